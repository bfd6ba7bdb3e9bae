// What the kernel asks of the machine: instruction sets, usable CPUs, the floating-point mode.
#pragma once

#include <cfenv>
#include <cstdint>
#include <vector>

#include "block.hpp"

namespace arraycheck {

struct InstructionSet {
    const char* name;
    const Loops* (*loops_for)(const Format&);
};

// Those that are built in and that this CPU runs, the best last.
const std::vector<InstructionSet>& instruction_sets();

// How many CPUs the calling thread may run on.
int usable_cpus();

// While it lives, this thread reads subnormals as they are, rounds to nearest and traps nothing,
// whatever the caller had set. The caller's mode and exception flags come back afterwards.
class KnownFloatMode {
  public:
    KnownFloatMode();
    ~KnownFloatMode();
    KnownFloatMode(const KnownFloatMode&) = delete;
    KnownFloatMode& operator=(const KnownFloatMode&) = delete;

  private:
#if defined(__x86_64__)
    unsigned saved_;
#elif defined(__aarch64__)
    uint64_t saved_control_, saved_status_;
#else
    std::fenv_t saved_;
#endif
};

}  // namespace arraycheck
