// Reduces a whole array: cuts it into chunks, shares them among threads, and joins the results.
#pragma once

#include "block.hpp"
#include "layout.hpp"

namespace arraycheck {

// A search stops at the first element of a wanted kind. Only its counts of those kinds mean
// anything, and only as zero or not.
enum Wanted : int { Everything = 0, Nan = 1, Inf = 2 };

struct Job {
    const Format& format;
    const Loops& loops;
    const Layout& layout;
    int wanted;
    int max_threads;  // 0 for every usable CPU
    // Polled now and then, on the calling thread. True abandons the job. May be null.
    bool (*interrupted)(void* context);
    void* context;
};

struct Result {
    Summary summary;
    int64_t first_bad = no_index;
};

Result reduce(const Job& job);

// The value of a floating-point `Summary::low` or `Summary::high`.
double decode_float(const Format& format, int64_t key);

}  // namespace arraycheck
