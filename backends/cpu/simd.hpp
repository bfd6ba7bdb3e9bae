// Vectors of the widest size that this translation unit's flags allow, on the vector extension
// of GCC and Clang. A comparison gives a mask: all ones in each lane where it holds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#define AC_INLINE inline __attribute__((always_inline))

namespace arraycheck::AC_ISA {

// With AC_WIDE the compiler splits AVX-512's vectors up, so that any CPU can test them.
#if defined(__AVX512BW__) || defined(AC_WIDE)
constexpr size_t vector_bytes = 64;
#elif defined(__AVX2__)
constexpr size_t vector_bytes = 32;
#else
constexpr size_t vector_bytes = 16;
#endif

template <class T, size_t Bytes>
struct VectorOf {
    typedef T type __attribute__((vector_size(Bytes)));
};
template <class T, size_t Bytes = vector_bytes>
using Vec = typename VectorOf<T, Bytes>::type;

template <class V>
using LaneOf = std::decay_t<decltype(std::declval<V>()[0])>;
template <class V>
constexpr size_t lanes = sizeof(V) / sizeof(LaneOf<V>);

template <class To, class From>
AC_INLINE To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
}

template <class V>
AC_INLINE V load(const char* p) {
    V v;
    __builtin_memcpy(&v, p, sizeof v);
    return v;
}

template <class V>
AC_INLINE V splat(LaneOf<V> x) { return x - V{}; }

template <class V>
AC_INLINE V min(V a, V b) { return a < b ? a : b; }

template <class V>
AC_INLINE V max(V a, V b) { return a > b ? a : b; }

// The lower (0) or upper (1) half of the lanes.
template <int Which, class V>
AC_INLINE auto half(V v) {
    Vec<LaneOf<V>, sizeof(V) / 2> part;
    __builtin_memcpy(&part, reinterpret_cast<const char*>(&v) + Which * sizeof part, sizeof part);
    return part;
}

template <class V, class Join>
AC_INLINE LaneOf<V> fold(V v, Join join) {
    if constexpr (lanes<V> == 2) {
        return static_cast<LaneOf<V>>(join(v[0], v[1]));
    } else {
        return fold(join(half<0>(v), half<1>(v)), join);
    }
}

template <class V>
AC_INLINE LaneOf<V> fold_min(V v) { return fold(v, [](auto a, auto b) { return min(a, b); }); }

template <class V>
AC_INLINE LaneOf<V> fold_max(V v) { return fold(v, [](auto a, auto b) { return max(a, b); }); }

template <class V>
AC_INLINE LaneOf<V> fold_sum(V v) { return fold(v, [](auto a, auto b) { return a + b; }); }

template <class V>
AC_INLINE bool any(V mask) {
    return fold(bit_cast<Vec<uint64_t>>(mask), [](auto a, auto b) { return a | b; }) != 0;
}

// The total of per-lane counters, which must be under 2^16.
template <class V>
AC_INLINE int64_t total(V counters) {
    if constexpr (sizeof(LaneOf<V>) == 1) {
        auto pairs = bit_cast<Vec<uint16_t>>(counters);
        return fold_sum((pairs & 0xff) + (pairs >> 8));
    } else {
        return fold_sum(counters);
    }
}

template <class V, size_t... I>
AC_INLINE V iota(std::index_sequence<I...>) { return V{static_cast<LaneOf<V>>(I)...}; }

// 0, 1, 2, ...
template <class V>
AC_INLINE V iota() { return iota<V>(std::make_index_sequence<lanes<V>>{}); }

template <class V, size_t... I>
AC_INLINE V swap_pairs(V v, std::index_sequence<I...>) {
#if defined(__clang__)
    return __builtin_shufflevector(v, v, (I ^ 1)...);
#else
    return __builtin_shuffle(v, V{static_cast<LaneOf<V>>(I ^ 1)...});
#endif
}

// Exchanges lanes 0 and 1, 2 and 3, and so on: the two parts of each complex number.
template <class V>
AC_INLINE V swap_pairs(V v) { return swap_pairs(v, std::make_index_sequence<lanes<V>>{}); }

}  // namespace arraycheck::AC_ISA
