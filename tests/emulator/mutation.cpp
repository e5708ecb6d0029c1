#include "mutation.h"

#include <set>
#include <string>
#include <string_view>
#include <utility>

namespace {

bool recording = false;
std::set<std::pair<const char*, int>> reached;
std::string mutant_file;
int mutant_line = 0;

}  // namespace

bool emulator::is_mutated(Site site) {
  if (recording) reached.insert({site.file, site.line});
  if (site.line != mutant_line) return false;
  const std::string_view file = site.file;
  return file.size() >= mutant_file.size() && file.substr(file.size() - mutant_file.size()) == mutant_file;
}

extern "C" {
#pragma GCC visibility push(default)

// `file` is the end of a path. Line 0 restores the kernels.
void emulator_mutate(const char* file, int line) { mutant_file = file, mutant_line = line; }

// Starts or stops recording. Returns a "path:line" row for each site that was reached since the last call.
const char* emulator_record_sites(bool on) {
  static std::string rows;
  rows.clear();
  for (const auto& [file, line] : std::exchange(reached, {}))
    rows += file + (":" + std::to_string(line)) + "\n";
  recording = on;
  return rows.c_str();
}

#pragma GCC visibility pop
}
