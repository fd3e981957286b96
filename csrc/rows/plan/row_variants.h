// Which variants of the CUDA row kernel are compiled. Each costs seconds of every build.
#pragma once

#include <cstdint>

#include "rows/rows.h"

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
  kAcross,          // threads of a block or a cluster whose neighbouring lanes have other rows
  kBlockOrCluster,  // for kernels that tell which from their launch; no plan names it
};

// What a kernel is compiled for: the operation's first specialisation, another, or the general one.
enum class Options : uint8_t { kFewest, kSome, kAny };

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
    if (access == Access::kDouble) return streaming && vectors == 1 && scope <= Scope::kBlock;
    if (streaming && (scope == Scope::kWarp || (heavy && scope == Scope::kAcross))) return false;
    if (streaming || scope == Scope::kAcross)
      return access == Access::kMixed && vectors == kUsualVectors;
    if (access == Access::kElements) return vectors == 1;
    // Unless they are staged, mixed kernels read unaligned float32 rows as fast.
    if (access == Access::kShifted && heavy && vector_length == 4 && scope != Scope::kWarp)
      return false;
    switch (vectors) {
      case 1:
        return access != Access::kShifted;
      case 2:
        return access == Access::kAligned ? scope != Scope::kCluster
                                          : access == Access::kShifted && scope == Scope::kWarp;
      case 3:  // would leave a warp's span no whole branch of the reduction's tree
        return access != Access::kMixed && scope == Scope::kWarp;
      case 8:  // keep the widest float32 rows in registers, and more of a softmax's loads in flight
        return scope == Scope::kCluster &&
               (most_streams == 1 || (vector_length == 4 && access != Access::kAligned));
      default:
        return vectors == kUsualVectors;
    }
  }

  // 64 values a thread, which leave few registers for options.
  constexpr bool has_longest_tile() const { return vectors == 8 && vector_length == 8; }

  // One vector a thread is the shape of launches that wait on latency, which branches slow most.
  // Kernels for unaligned rows are twice as long as the others, so they get the fewest
  // specialisations.
  constexpr Detail detail() const {
    if (has_longest_tile()) return Detail::kCoarse;
    switch (access) {
      case Access::kAligned:
        // Quantisation and gates are for half-precision models.
        if (heavy && vector_length == 4 && vectors > 1) return Detail::kNone;
        return vectors == 1 ? Detail::kExact : Detail::kFine;
      case Access::kShifted:
        return heavy || (vectors == 8 && most_streams > 1) ? Detail::kNone : Detail::kCoarse;
      case Access::kElements:
        return Detail::kFine;
      case Access::kMixed:
        if (most_streams == 1) return Detail::kFine;
        if (heavy || streaming || vectors == 8 || scope == Scope::kAcross) return Detail::kNone;
        return vectors == 1 ? Detail::kFine : Detail::kCoarse;
      default:
        return Detail::kNone;
    }
  }

  // Unaligned rows with unusual options are rare. Unless they are staged, they take the usual count
  // of vectors or more.
  constexpr bool has_general_kernel() const {
    if (has_longest_tile()) return false;
    return access != Access::kShifted ||
           (vectors >= kUsualVectors && (!heavy || vector_length == 8));
  }

  // The longest kernels are compiled once for blocks and clusters, which costs them a branch.
  constexpr Scope compiled_scope(bool general) const {
    const bool longest =
        (general || streaming) && access != Access::kAligned && access != Access::kDouble;
    return longest && (scope == Scope::kBlock || scope == Scope::kCluster) ? Scope::kBlockOrCluster
                                                                           : scope;
  }

  // Whether the operation's first specialisation is its only one: the plain softmax of a GEMM's
  // float32 logits.
  constexpr bool has_one_specialization() const {
    return access == Access::kMixed && most_streams == 1;
  }

  // A thread's. Spills cost a fifth of the bandwidth; the occupancy that 80 take, little.
  constexpr int registers(Options options) const {
    if (has_longest_tile())
      return access == Access::kAligned && options == Options::kFewest ? 80 : 96;
    const bool general = options == Options::kAny;
    if (streaming || (vectors == 8 && most_streams > 1)) return 128;
    if (heavy && access == Access::kShifted) return 96;
    return vectors < 3 || (access == Access::kAligned && !general && !heavy) ? 64 : 80;
  }
};

}  // namespace fused_norm
