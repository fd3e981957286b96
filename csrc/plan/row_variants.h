// Which variants of the CUDA row kernel are compiled. Each costs seconds of every build.
#pragma once

#include <cstdint>

namespace fused_norm {

inline constexpr int kWarpSize = 32;
inline constexpr int kMaxThreadsPerBlock = 768;  // what 64K registers allow at 80 a thread
inline constexpr int kMaxAcrossThreads = 512;
inline constexpr int kMaxWarpsPerRow = 256;
inline constexpr int kMaxBlocksPerRow = 16;
inline constexpr int kUsualVectors = 4;  // for each thread, where there is work enough
inline constexpr int kVectorBytes = 16;
inline constexpr int kMixedVectorLength = 4;

// How a kernel reaches memory. Each kind also serves the problems of those before it.
enum class Access : uint8_t {
  kAligned,   // one dtype, and every row is whole 16-byte vectors
  kShifted,   // one dtype, and rows are contiguous
  kElements,  // the same, moved one element at a time
  kMixed,     // any dtypes but float64, any strides
  kDouble,    // anything, in float64 arithmetic
};

// Who shares a row.
enum class Scope : uint8_t {
  kWarp,  // the lanes of a warp or of a part of one
  kBlock,
  kCluster,
  kAcross,  // threads of a block or a cluster whose neighbouring lanes have other rows
};

struct Variant {
  Access access;
  int vector_length;
  int vectors;  // for each thread
  Scope scope;
  bool streaming;
  // Of the operation; see RowProblem.
  int most_streams;
  bool heavy;

  constexpr bool exists() const {
    if (access == Access::kDouble) return streaming && vectors == 1;
    if (streaming || scope == Scope::kAcross)
      return access == Access::kMixed && vectors == kUsualVectors;
    if (access == Access::kElements) return vectors == 1;
    // Mixed kernels read unaligned float32 rows as fast.
    if (access == Access::kShifted && heavy) return vectors == kUsualVectors && vector_length == 8;
    switch (vectors) {
      case 1:
        return access != Access::kShifted;
      case 2:
        return access != Access::kMixed;
      case 3:  // would leave a warp's span no whole branch of the reduction's tree
        return access != Access::kMixed && scope == Scope::kWarp;
      case 8:  // keep the widest float32 rows in registers
        return scope == Scope::kCluster && vector_length == 4 &&
               (most_streams == 1 || access != Access::kAligned);
      default:
        return vectors == kUsualVectors;
    }
  }

  // How many of the operation's first forms are compiled too. They are where they measured faster.
  constexpr int special_forms(int all) const {
    switch (access) {
      case Access::kAligned:
        return vectors != 2 || scope != Scope::kCluster ? all : 0;
      case Access::kShifted:
        if (heavy || (vectors == 2 && scope != Scope::kWarp)) return 0;
        return vectors < 8 || most_streams == 1 ? all : 0;
      case Access::kElements:
        return all;
      case Access::kMixed:
        if (most_streams == 1) return all > 0 ? 1 : 0;  // the plain softmax that follows a product
        return heavy || streaming || vectors == 8 || scope == Scope::kAcross ? 0 : all;
      default:
        return 0;
    }
  }

  // A thread's. Spills cost a fifth of the bandwidth; the occupancy that 80 take, little.
  constexpr int registers(bool general) const {
    if (streaming || (vectors == 8 && most_streams > 1)) return 128;
    if (heavy && access == Access::kShifted) return 96;
    return vectors < 3 || (access == Access::kAligned && !general && !heavy) ? 64 : 80;
  }
};

}  // namespace fused_norm
