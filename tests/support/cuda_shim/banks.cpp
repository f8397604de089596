// Counts bank conflicts in the shared memory that a launch provides, from the addresses that the lanes of a warp use
// when they pass the same place in the code for the same time between two barriers.
#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "shim.h"

namespace shim {
static bool counting;
static unsigned long long conflicts;
static std::map<std::pair<const void *, unsigned>, unsigned> visits;  // of a thread to a place
static std::map<std::tuple<const void *, unsigned, unsigned>, std::set<size_t>> phases;

// The lanes that are served together ask for 128 bytes at most.
void count_banks(const void *site, const char *address, size_t size) {
  if (!counting) return;
  const unsigned thread = thread_index().x, together = 128 / std::max(size, size_t{4});
  auto &words = phases[{site, visits[{site, thread}]++, thread / together}];
  for (size_t byte = 0; byte < size; byte += 4) words.insert((address + byte - launch_memory) / 4);
}

void settle_banks() {
  for (const auto &[_, words] : phases) {
    unsigned in_bank[32] = {};
    for (size_t word : words) ++in_bank[word % 32];
    conflicts += *std::max_element(in_bank, in_bank + 32) - 1;
  }
  phases.clear(), visits.clear();
}
}  // namespace shim

// For tests: the cycles lost since counting was last switched.
extern "C" unsigned long long shim_count_conflicts(bool on) {
  return shim::counting = on, std::exchange(shim::conflicts, 0);
}
