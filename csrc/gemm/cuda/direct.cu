#include "cuda/sm80.cuh"
#include "gemm/direct.h"
#include "rows/plan/row_variants.h"

namespace fused_norm::cuda {
namespace {

// Four neighbouring lanes, a quad, read 64 bytes of one column of `b`.
constexpr int kQuad = 4;
constexpr int kStepBytes = kQuad * kVectorBytes;

FN_KERNEL int quad() {
  return threadIdx.x / kQuad;
}
FN_KERNEL int in_quad() {
  return threadIdx.x % kQuad;
}

// On tensor cores. They expect another order of k, but `a` and `b` differ from it alike.
template <class T>
struct Fragment {
  static constexpr int kLoads = 2;    // rows of `a` that a lane reads
  static constexpr int kResults = 4;  // that it ends with

  static FN_KERNEL int loaded_row(int i) { return quad() + 8 * i; }
  static FN_KERNEL int row(int result) { return quad() + result / 2 * 8; }
  static FN_KERNEL int column(int result) { return 2 * in_quad() + result % 2; }

  FN_KERNEL void add(const uint4 (&a)[kLoads], uint4 b) {
    ptx::mma<T>(sums, {a[0].x, a[1].x, a[0].y, a[1].y}, b.x, b.y);
    ptx::mma<T>(sums, {a[0].z, a[1].z, a[0].w, a[1].w}, b.z, b.w);
  }
  FN_KERNEL float result(int i) const { return sums[i]; }

  float sums[4] = {};
};

template <>
struct Fragment<float> {
  static constexpr int kLoads = 4;
  static constexpr int kResults = 1;

  static FN_KERNEL int loaded_row(int i) { return i; }
  static FN_KERNEL int row(int) { return in_quad(); }
  static FN_KERNEL int column(int) { return quad(); }

  FN_KERNEL void add(const uint4 (&a)[kLoads], uint4 b) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      for (const auto word : {&uint4::x, &uint4::y, &uint4::z, &uint4::w})
        sums[i] = fmadd(__uint_as_float(a[i].*word), __uint_as_float(b.*word), sums[i]);
    }
  }
  FN_KERNEL float result(int) const {
    float mine = 0;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      float sum = sums[i] + __shfl_xor_sync(kAllLanes, sums[i], 1);
      sum += __shfl_xor_sync(kAllLanes, sum, 2);
      if (i == in_quad()) mine = sum;
    }
    return mine;
  }

  float sums[kLoads] = {};
};

// A lane's share of a row of `a` or a column of `b`. Past either end it reads zeros.
struct Line {
  const std::byte* start;
  int bytes;

  Line() = default;
  FN_KERNEL Line(const DirectGemm::Matrices& matrices, int index, int count, int k_bytes)
      : start(matrices.data + blockIdx.z * matrices.batch_step + index * matrices.step +
              in_quad() * kVectorBytes),
        bytes(index < count ? k_bytes - in_quad() * kVectorBytes : 0) {}

  FN_KERNEL uintptr_t bits() const { return reinterpret_cast<uintptr_t>(start) | bytes; }

  FN_KERNEL uint4 load(int offset) const { return ptx::load16(start + offset, offset < bytes); }
};

template <class T, int kFragments>
__global__ void __launch_bounds__(DirectTile::kMaxWarps* kWarpSize, 1)
    direct_gemm(const __grid_constant__ DirectGemm gemm) {
  using Part = Fragment<T>;
  constexpr DirectTile kTile{kFragments};
  constexpr int kColumns = DirectTile::kFragmentColumns;
  constexpr int kSteps = kTile.chunk_bytes() / kStepBytes;
  const int first_row = blockIdx.y * DirectTile::rows(sizeof(T));
  const int first_column = (blockIdx.x * blockDim.z + threadIdx.z) * kTile.columns();
  const auto rows = Tile<Line, Part::kLoads>::generate(
      [&](int i) { return Line(gemm.a, first_row + Part::loaded_row(i), gemm.m, gemm.k_bytes); });
  const auto columns = Tile<Line, kFragments>::generate([&](int i) {
    return Line(gemm.b, first_column + i * kColumns + quad(), gemm.n, gemm.k_bytes);
  });
  uintptr_t addresses = 0;
  for (const Line& row : rows.at) addresses |= row.bits();
  for (const Line& column : columns.at) addresses |= column.bits();
  ptx::wait_for_previous_kernel(addresses);
  ptx::let_next_kernel_start();

  Part parts[kFragments];
#pragma unroll 1
  for (int chunk = threadIdx.y * kTile.chunk_bytes(); chunk < gemm.k_bytes;
       chunk += blockDim.y * kTile.chunk_bytes()) {
    uint4 a[kSteps][Part::kLoads];
    uint4 b[kSteps][kFragments];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int offset = chunk + step * kStepBytes;
#pragma unroll
      for (int i = 0; i < kFragments; ++i) b[step][i] = columns.at[i].load(offset);
#pragma unroll
      for (int i = 0; i < Part::kLoads; ++i) a[step][i] = rows.at[i].load(offset);
    }
    __syncwarp();  // or the compiler saves registers by waiting for one step's loads at a time
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < kFragments; ++i) parts[i].add(a[step], b[step][i]);
    }
  }

  constexpr int kResults = kFragments * Part::kResults;
  const auto result = [&](int i) { return parts[i / Part::kResults].result(i % Part::kResults); };
  const auto store = [&](int i, float value) {
    const int row = first_row + Part::row(i % Part::kResults);
    const int column =
        first_column + i / Part::kResults * kColumns + Part::column(i % Part::kResults);
    std::byte* start = gemm.result.data + blockIdx.z * gemm.result.batch_step;
    ptx::store(start + row * gemm.result.step + column * sizeof(float), __float_as_uint(value),
               row < gemm.m && column < gemm.n);
  };
  if (blockDim.y == 1) {
#pragma unroll
    for (int i = 0; i < kResults; ++i) store(i, result(i));
    return;
  }
  // The warps that divided k now divide the results, and add each one's parts in order.
  extern __shared__ float sums[][kWarpSize];
  const auto mine = sums + threadIdx.z * blockDim.y * kResults;
#pragma unroll
  for (int i = 0; i < kResults; ++i) mine[threadIdx.y * kResults + i][threadIdx.x] = result(i);
  __syncthreads();
  for (int i = threadIdx.y; i < kResults; i += blockDim.y) {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < DirectTile::kMaxWarps; ++warp)
      sum += warp < blockDim.y ? mine[warp * kResults + i][threadIdx.x] : 0;
    store(i, sum);
  }
}

template <class T>
const void* kernel_for(DirectTile tile) {
  static_assert(DirectTile::kMaxFragments == 2);
  return reinterpret_cast<const void*>(tile.fragments == 1 ? &direct_gemm<T, 1>
                                                           : &direct_gemm<T, 2>);
}

}  // namespace

const void* direct_kernel_for(DType dtype, DirectTile tile) {
  if (dtype == DType::kFloat32) return kernel_for<float>(tile);
  return dtype == DType::kFloat16 ? kernel_for<__half>(tile) : kernel_for<__nv_bfloat16>(tile);
}

}  // namespace fused_norm::cuda
