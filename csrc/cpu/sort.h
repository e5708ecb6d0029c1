// A stable radix sort of indices by integer keys.
#pragma once

#include <algorithm>
#include <vector>

#include "common/scalar.h"

namespace roiops::cpu {

// The indices 0 to count - 1 by rising key_of(index), the lower index first among equals.
template <class KeyOf>
std::vector<int32_t> sorted_indices(int32_t count, KeyOf key_of) {
  using Key = std::make_unsigned_t<decltype(key_of(0))>;
  struct Entry {
    Key key;
    int32_t index;
  };
  constexpr int kBits = 8 * sizeof(Key);
  std::vector<Entry> entries(count);
  Key varying = 0;
  for (int32_t i = 0; i < count; ++i) {
    entries[i] = {static_cast<Key>(key_of(i)) ^ Key{1} << (kBits - 1), i};
    varying |= entries[i].key ^ entries[0].key;
  }
  if (count < 64) {
    std::sort(entries.begin(), entries.end(),
              [](Entry a, Entry b) { return a.key != b.key ? a.key < b.key : a.index < b.index; });
  } else {
    std::vector<Entry> moved(count);
    for (int shift = 0; shift < kBits; shift += 8) {
      if ((varying >> shift & 255) == 0) continue;
      int32_t next[257] = {};
      for (const Entry& entry : entries) ++next[(entry.key >> shift & 255) + 1];
      for (int digit = 0; digit < 256; ++digit) next[digit + 1] += next[digit];
      for (const Entry& entry : entries) moved[next[entry.key >> shift & 255]++] = entry;
      entries.swap(moved);
    }
  }
  std::vector<int32_t> indices(count);
  for (int32_t i = 0; i < count; ++i) indices[i] = entries[i].index;
  return indices;
}

}  // namespace roiops::cpu
