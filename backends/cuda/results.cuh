// Joining the results of threads, warps and blocks, always in the same order.
#pragma once
#include "launch.cuh"

#define AC_INLINE __device__ __forceinline__

constexpr i64 highest_key = 0x7fffffffffffffffLL, lowest_key = -highest_key - 1;
constexpr u64 nowhere = ~0ULL;
constexpr u32 whole_warp = ~0U;
constexpr int warp_threads = 32, block_warps = block_threads / warp_threads;

template <class T>
AC_INLINE T least(T a, T b) {
    return b < a ? b : a;
}

template <class T>
AC_INLINE T most(T a, T b) {
    return a < b ? b : a;
}

AC_INLINE double power_of_two(int exponent) {
    return __longlong_as_double(static_cast<i64>(1023 + exponent) << 52);
}

// Only float64 needs bands: 1 for magnitudes from 2^400, -1 for those below 2^-400, else 0.
// Scaled by its band, any value can be squared, and 2^64 of the squares added.
constexpr int band_width = 600;

AC_INLINE i64 band_of(double x) {
    const int exponent = static_cast<int>(__double_as_longlong(x) >> 52 & 0x7ff) - 1023;
    return (exponent >= 400) - (exponent < -400);
}

AC_INLINE void raise_band(Sums& sums, i64 band) {
    if (sums.band == band) return;
    const double scale = band - sums.band == 1 ? power_of_two(-band_width) : 0.0;
    sums = {sums.sum * scale, sums.squares * scale * scale, band};
}

template <bool Banded>
AC_INLINE void add(Sums& to, Sums from) {
    if constexpr (Banded) {
        const i64 band = most(to.band, from.band);
        raise_band(to, band);
        raise_band(from, band);
    }
    to.sum += from.sum;
    to.squares += from.squares;
}

template <bool Banded>
AC_INLINE Result no_result() {
    return {0, 0, 0, 0, 0, nowhere, highest_key, lowest_key, {0.0, 0.0, Banded ? -1 : 0}};
}

template <bool Banded>
AC_INLINE void join(Result& to, const Result& from) {
    to.nan += from.nan;
    to.posinf += from.posinf;
    to.neginf += from.neginf;
    to.zero += from.zero;
    to.subnormal += from.subnormal;
    to.first_bad = least(to.first_bad, from.first_bad);
    to.low = least(to.low, from.low);
    to.high = most(to.high, from.high);
    add<Banded>(to.sums, from.sums);
}

// Lane 0 gets the result of the first `lanes` lanes.
template <bool Banded>
AC_INLINE void join_lanes(Result& r, int lanes) {
#pragma unroll 1
    for (int gap = lanes / 2; gap; gap /= 2) {
        const auto other = [gap](auto x) { return __shfl_xor_sync(whole_warp, x, gap); };
        const Result theirs = {
            other(r.nan),  other(r.posinf),    other(r.neginf),
            other(r.zero), other(r.subnormal), other(r.first_bad),
            other(r.low),  other(r.high),
            {other(r.sums.sum), other(r.sums.squares), Banded ? other(r.sums.band) : 0}};
        join<Banded>(r, theirs);
    }
}

// Thread 0 gets the result of the block. A barrier must come between two calls.
template <bool Banded>
AC_INLINE void join_block(Result& r) {
    __shared__ Result of_warp[block_warps];
    const u32 warp = threadIdx.x / warp_threads, lane = threadIdx.x % warp_threads;
    const bool has_elements = r.low <= r.high || r.first_bad != nowhere;
    if (__any_sync(whole_warp, has_elements)) join_lanes<Banded>(r, warp_threads);
    if (lane == 0) of_warp[warp] = r;
    __syncthreads();  // the warps' results are in place
    if (warp == 0) {
        r = of_warp[lane % block_warps];
        join_lanes<Banded>(r, block_warps);
    }
}
