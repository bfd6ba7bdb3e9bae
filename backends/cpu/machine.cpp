#include "machine.hpp"

#include <algorithm>
#include <thread>

#if defined(__linux__)
#include <sched.h>
#endif
#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace arraycheck {

const std::vector<InstructionSet>& instruction_sets() {
    static const std::vector<InstructionSet> sets = [] {
#if defined(__x86_64__)
        std::vector<InstructionSet> found{{"sse2", baseline::loops_for}};
#elif defined(__aarch64__)
        std::vector<InstructionSet> found{{"neon", baseline::loops_for}};
#else
        std::vector<InstructionSet> found{{"generic", baseline::loops_for}};
#endif
#if defined(AC_X86_VARIANTS)
        // Every CPU with AVX2 and FMA has F16C, which older Clang cannot ask for.
        if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
            found.push_back({"avx2", avx2::loops_for});
            if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
                found.push_back({"avx512", avx512::loops_for});
            }
        }
#endif
        return found;
    }();
    return sets;
}

int usable_cpus() {
#if defined(__linux__)
    cpu_set_t allowed[8];  // 8,192 CPUs
    if (sched_getaffinity(0, sizeof allowed, allowed) == 0) {
        return CPU_COUNT_S(sizeof allowed, allowed);
    }
#endif
    return static_cast<int>(std::max(1u, std::thread::hardware_concurrency()));
}

#if defined(__x86_64__)

// Subnormal *results* are flushed: the sums are scaled so that those are too small to matter,
// and producing one is slow. Subnormal inputs are left alone.
KnownFloatMode::KnownFloatMode() : saved_(_mm_getcsr()) {
    _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON);
}
KnownFloatMode::~KnownFloatMode() { _mm_setcsr(saved_); }

#elif defined(__aarch64__)

KnownFloatMode::KnownFloatMode() {
    asm volatile("mrs %0, fpcr\n\tmrs %1, fpsr" : "=r"(saved_control_), "=r"(saved_status_));
    asm volatile("msr fpcr, xzr" ::: "memory");
}
KnownFloatMode::~KnownFloatMode() {
    asm volatile("msr fpcr, %0\n\tmsr fpsr, %1" ::"r"(saved_control_), "r"(saved_status_) : "memory");
}

#else

KnownFloatMode::KnownFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
}
KnownFloatMode::~KnownFloatMode() { std::fesetenv(&saved_); }

#endif

}  // namespace arraycheck
