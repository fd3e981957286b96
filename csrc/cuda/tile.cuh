// The values of a row that one thread holds, and where they lie in the row.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "core/dtype.h"
#include "core/reductions.h"
#include "cuda/ptx.cuh"
#include "rows/rows.h"

namespace fused_norm::cuda {

inline constexpr unsigned kAllLanes = 0xffffffff;

// Blocks take the last rows first. Other kernels work forwards, so those are the rows that the
// previous one left in L2, and the first ones are then there for the next.
FN_KERNEL uint32_t block_of_rows() {
  return gridDim.x - 1 - blockIdx.x;
}

template <class Real, int kSize>
struct Tile {
  Real at[kSize];

  Tile() = default;
  FN_KERNEL explicit Tile(Real value) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) at[i] = value;
  }

  template <class Function>
  static FN_KERNEL Tile generate(Function function) {
    Tile tile;
#pragma unroll
    for (int i = 0; i < kSize; ++i) tile.at[i] = function(i);
    return tile;
  }

  friend FN_KERNEL Tile operator+(const Tile& a, const Tile& b) {
    return generate([&](int i) { return a.at[i] + b.at[i]; });
  }
  friend FN_KERNEL Tile operator-(const Tile& a, const Tile& b) {
    return generate([&](int i) { return a.at[i] - b.at[i]; });
  }
  friend FN_KERNEL Tile operator*(const Tile& a, const Tile& b) {
    return generate([&](int i) { return a.at[i] * b.at[i]; });
  }
};

// Consecutive columns of one row, shared by the lanes of a warp, or of a part of one. A lane's
// k-th vector is the span's vector k * lanes + lane.
struct Span {
  Position row;
  int64_t first;  // column
  int count;      // columns that exist: fewer than the lanes hold at a row's end, or none
  int lanes;
  int lane;
  // These two are known at compile time to be so.
  bool whole_warp;
  bool one_lane;
  ptx::Route route = ptx::Route::kCached;  // for what is moved once; known at compile time

  FN_KERNEL int vector(int k) const { return k * lanes + lane; }
};

// Conversions between floats and the 32-bit words that hold elements of T.
template <class T>
struct Packing {
  static constexpr int kPerWord = 4 / sizeof(T);

  static FN_KERNEL float unpack(uint32_t word, int index) {
    if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(word);
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      return __uint_as_float(index == 0 ? word << 16 : word & 0xffff0000);
    } else {
      const __half2 pair = reinterpret_cast<const __half2&>(word);
      return index == 0 ? __low2float(pair) : __high2float(pair);
    }
  }

  static FN_KERNEL uint32_t pack(const float* values) {
    if constexpr (std::is_same_v<T, float>) {
      return __float_as_uint(values[0]);
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      const __nv_bfloat162 pair = __floats2bfloat162_rn(values[0], values[1]);
      return reinterpret_cast<const uint32_t&>(pair);
    } else {
      const __half2 pair = __floats2half2_rn(values[0], values[1]);
      return reinterpret_cast<const uint32_t&>(pair);
    }
  }

  // The same bits as adding in float32 and rounding.
  static FN_KERNEL uint32_t add(uint32_t a, uint32_t b) {
    using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
    using Word = std::conditional_t<kPerWord == 1, float, Pair>;
    const Word sum = reinterpret_cast<const Word&>(a) + reinterpret_cast<const Word&>(b);
    return reinterpret_cast<const uint32_t&>(sum);
  }

  template <int kSize>
  static FN_KERNEL Tile<float, kSize> round(const Tile<float, kSize>& tile) {
    return Tile<float, kSize>::generate(
        [&](int i) { return unpack(pack(&tile.at[i - i % kPerWord]), i % kPerWord); });
  }
};

// Calls function(T{}) for the T that `dtype` names, which is not float64.
template <class Function>
FN_KERNEL void visit_narrow(DType dtype, Function function) {
  if (dtype == DType::kFloat32) {
    function(float{});
  } else if (dtype == DType::kBFloat16) {
    function(__nv_bfloat16{});
  } else {
    function(__half{});
  }
}

}  // namespace fused_norm::cuda
