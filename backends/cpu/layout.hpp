// Walks an array of any strides in the order of its memory, and maps places back to C order.
#pragma once

#include <cstddef>
#include <cstdint>

#include "block.hpp"

namespace arraycheck {

constexpr int max_dims = 64;
constexpr int64_t no_index = INT64_MAX;

// A "position" counts elements in memory order; an "index" counts them in the array's C order.
class Layout {
  public:
    Layout(const Format& format, bool swapped, const char* data, int ndim, const ptrdiff_t* shape,
           const ptrdiff_t* strides);

    int64_t size() const { return size_; }
    size_t item_bytes() const { return item_bytes_; }

    // Up to `most` elements from `position` on, where they lie. Empty if they must be copied.
    Block view(int64_t position, int64_t most) const;

    // Exactly `count` elements from `position` on, copied to `scratch`.
    Block copy(int64_t position, int64_t count, char* scratch) const;

    // None of `count` elements from `position` on has a smaller index than this.
    int64_t least_index(int64_t position, int64_t count) const;

    // The smaller of `best` and the indices of the non-finite elements of a contiguous block.
    int64_t first_bad(Block block, int64_t position, int64_t best) const;

  private:
    struct Dim {
        int64_t extent, step;
    };

    // An odometer over dimensions, innermost first, that tracks the sum of their steps.
    struct Space {
        Dim dims[max_dims];
        int ndim = 0;

        void add_outer(Dim dim);
        int64_t seek(int64_t position, int64_t* digits) const;
        int64_t next_row(int64_t offset, int64_t* digits) const;
        int64_t lower_bound(int64_t first, int64_t last) const;
    };

    bool is_bad(const char* element) const;

    Format format_;
    bool swapped_;
    size_t item_bytes_;
    int64_t size_ = 1;
    const char* base_;        // the element at position 0
    int64_t base_index_ = 0;  // and its index
    Space memory_, index_;
};

}  // namespace arraycheck
