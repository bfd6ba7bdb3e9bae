#include "layout.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace arraycheck {
namespace {

// Shorter runs are cheaper to copy together than to summarize one by one.
constexpr size_t min_in_place_bytes = 1024;

template <class T>
T load(const char* p) {
    T x;
    std::memcpy(&x, p, sizeof x);
    return x;
}

template <size_t Bytes>
void gather(char* to, const char* from, int64_t step, int64_t count) {
    for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * Bytes, from + i * step, Bytes);
}

void gather(char* to, const char* from, int64_t step, int64_t count, size_t bytes) {
    if (step == static_cast<int64_t>(bytes) && count >= 8) {
        std::memcpy(to, from, count * bytes);
        return;
    }
    switch (bytes) {
        case 1: return gather<1>(to, from, step, count);
        case 2: return gather<2>(to, from, step, count);
        case 4: return gather<4>(to, from, step, count);
        case 8: return gather<8>(to, from, step, count);
        default: return gather<16>(to, from, step, count);
    }
}

template <class T, class Swap>
void swap_each(char* p, size_t bytes, Swap swap) {
    for (size_t i = 0; i < bytes; i += sizeof(T)) {
        T x = swap(load<T>(p + i));
        std::memcpy(p + i, &x, sizeof x);
    }
}

void swap_bytes(char* p, size_t bytes, int width) {
    if (width == 2) swap_each<uint16_t>(p, bytes, [](auto x) { return __builtin_bswap16(x); });
    if (width == 4) swap_each<uint32_t>(p, bytes, [](auto x) { return __builtin_bswap32(x); });
    if (width == 8) swap_each<uint64_t>(p, bytes, [](auto x) { return __builtin_bswap64(x); });
}

}  // namespace

void Layout::Space::add_outer(Dim dim) {
    if (ndim > 0 && dims[ndim - 1].extent * dims[ndim - 1].step == dim.step) {
        dims[ndim - 1].extent *= dim.extent;
    } else {
        dims[ndim++] = dim;
    }
}

int64_t Layout::Space::seek(int64_t position, int64_t* digits) const {
    int64_t offset = 0;
    for (int d = 0; d < ndim - 1; ++d) {
        digits[d] = position % dims[d].extent;
        position /= dims[d].extent;
        offset += digits[d] * dims[d].step;
    }
    digits[ndim - 1] = position;
    return offset + position * dims[ndim - 1].step;
}

int64_t Layout::Space::next_row(int64_t offset, int64_t* digits) const {
    for (int d = 0; d < ndim - 1; ++d) {
        offset += dims[d + 1].step - digits[d] * dims[d].step;
        digits[d] = 0;
        if (++digits[d + 1] < dims[d + 1].extent) break;
    }
    return offset;
}

// No position from `first` to `last` has a smaller offset than this.
int64_t Layout::Space::lower_bound(int64_t first, int64_t last) const {
    int64_t from[max_dims], to[max_dims], bound = 0;
    seek(first, from);
    seek(last, to);
    bool parted = false;
    for (int d = ndim - 1; d >= 0; --d) {
        int64_t low = parted ? 0 : from[d], high = parted ? dims[d].extent - 1 : to[d];
        bound += std::min(low * dims[d].step, high * dims[d].step);
        parted |= low != high;
    }
    return bound;
}

Layout::Layout(const Format& format, bool swapped, const char* data, int ndim,
               const ptrdiff_t* shape, const ptrdiff_t* strides)
    : format_(format), swapped_(swapped), item_bytes_(format.bytes * format.parts), base_(data) {
    struct Axis {
        int64_t extent, stride, index_step;
    } axes[max_dims];
    if (std::find(shape, shape + ndim, 0) != shape + ndim) {
        size_ = 0;
        return;
    }
    int count = 0;
    for (int d = ndim - 1; d >= 0; size_ *= shape[d--]) {
        if (shape[d] == 1) continue;
        Axis axis{shape[d], strides[d], size_};
        if (axis.stride < 0) {
            base_ += (axis.extent - 1) * axis.stride;
            base_index_ += (axis.extent - 1) * axis.index_step;
            axis = {axis.extent, -axis.stride, -axis.index_step};
        }
        int at = count++;
        for (; at > 0 && axes[at - 1].stride > axis.stride; --at) axes[at] = axes[at - 1];
        axes[at] = axis;
    }
    if (count == 0) axes[count++] = {1, static_cast<int64_t>(item_bytes_), 1};
    for (int d = 0; d < count; ++d) {
        memory_.add_outer({axes[d].extent, axes[d].stride});
        index_.add_outer({axes[d].extent, axes[d].index_step});
    }
}

Block Layout::view(int64_t position, int64_t most) const {
    const Dim row = memory_.dims[0];
    if (swapped_ || row.step != static_cast<int64_t>(item_bytes_)) return {};
    int64_t digits[max_dims];
    const int64_t offset = memory_.seek(position, digits);
    const int64_t run = std::min(most, row.extent - digits[0]);
    if (run < most && row.extent * item_bytes_ < min_in_place_bytes) return {};
    return {base_ + offset, run * item_bytes_};
}

Block Layout::copy(int64_t position, int64_t count, char* scratch) const {
    int64_t digits[max_dims];
    int64_t offset = memory_.seek(position, digits);
    const Dim row = memory_.dims[0];
    for (int64_t done = 0;;) {
        const int64_t run = std::min(count - done, row.extent - digits[0]);
        gather(scratch + done * item_bytes_, base_ + offset, row.step, run, item_bytes_);
        if ((done += run) == count) break;
        offset = memory_.next_row(offset, digits);
    }
    if (swapped_) swap_bytes(scratch, count * item_bytes_, format_.bytes);
    return {scratch, count * item_bytes_};
}

int64_t Layout::least_index(int64_t position, int64_t count) const {
    return base_index_ + index_.lower_bound(position, position + count - 1);
}

inline bool Layout::is_bad(const char* element) const {
    const uint64_t sign = uint64_t{1} << (8 * format_.bytes - 1);
    for (const char* p = element; p != element + item_bytes_; p += format_.bytes) {
        uint64_t bits = format_.bytes == 4   ? load<uint32_t>(p)
                        : format_.bytes == 2 ? load<uint16_t>(p)
                        : format_.bytes == 8 ? load<uint64_t>(p)
                                             : load<uint8_t>(p);
        uint64_t magnitude = format_.kind == Kind::UnsignedFloat ? bits : bits & (sign - 1);
        if (magnitude > static_cast<uint64_t>(format_.max_finite)) return true;
        if (format_.negative_zero_is_nan && bits == sign) return true;
    }
    return false;
}

int64_t Layout::first_bad(Block block, int64_t position, int64_t best) const {
    const auto count = static_cast<int64_t>(block.bytes / item_bytes_);
    int64_t digits[max_dims];
    int64_t offset = index_.seek(position, digits);
    const Dim row = index_.dims[0];
    for (int64_t done = 0;;) {
        // Along a row the index only rises or only falls: search from the end where it is least.
        const int64_t run = std::min(count - done, row.extent - digits[0]);
        const int64_t direction = row.step > 0 ? 1 : -1;
        for (int64_t i = row.step > 0 ? 0 : run - 1; i >= 0 && i < run; i += direction) {
            int64_t index = base_index_ + offset + i * row.step;
            if (index >= best) break;
            if (is_bad(block.data + (done + i) * item_bytes_)) best = index;
        }
        if ((done += run) == count) return best;
        offset = index_.next_row(offset, digits);
    }
}

}  // namespace arraycheck
