// Turns an address in this module into source lines, with binutils' addr2line.
#include <dlfcn.h>
#include <stdio.h>

#include <sstream>

#include "races.h"

std::string emulator::source_of(const void* code) {
  Dl_info module;
  dladdr(code, &module);
  std::ostringstream offset;
  offset << std::hex << std::showbase
         << static_cast<const char*>(code) - static_cast<char*>(module.dli_fbase) - 1;
  std::string command = "addr2line --inlines --basenames " + offset.str() + " --exe='", lines;
  for (const char* c = module.dli_fname; *c; ++c) command += *c == '\'' ? "'\\''" : std::string(1, *c);
  if (FILE* output = popen((command + "'").c_str(), "r")) {
    for (char line[256]; fscanf(output, "%255s%*[^\n]", line) == 1;)
      lines += (lines.empty() ? "" : " in ") + std::string(line);
    pclose(output);
  }
  return lines.empty() ? "offset " + offset.str() : lines;
}
