#include "torch/cpu_gemm.h"

#include <ATen/Parallel.h>
#include <ATen/cpu/Utils.h>

#include <cstring>

#include "rows/cpu/kernels.h"
#include "torch/checks.h"
#include "torch/execute.h"
#include "torch/outputs.h"

namespace fused_norm {
namespace {

using cpu::Panel;

constexpr int64_t kRowsPerTask = 512;   // over which the packing of a panel is spread
constexpr int64_t kRowsToSplit = 64;    // for each thread, which then packs every panel
constexpr int64_t kTasksToBalance = 4;  // for each thread
constexpr int64_t kMultipliesPerThread = 1 << 17;

struct alignas(64) Buffers {
  float panel[Panel::kDepth * Panel::kColumns];
  float sums[kRowsPerTask * Panel::kColumns];
  float amx_rows[Panel::kAmxRows * Panel::kDepth];
};
static_assert(sizeof(Buffers) <= cpu::kCacheBytes && kRowsPerTask % Panel::kAmxRows == 0);

// Whether the processor multiplies bfloat16 as it is.
bool multiplies_pairs() {
  static const bool able = cpu_instruction_set() == "AVX512" &&
                           at::cpu::get_cpu_capabilities().at("avx512_bf16").toBool();
  return able;
}

void multiply_packed(const float* a, int64_t pitch, int64_t rows, const Panel& b, bool adds,
                     Buffers& buffers) {
#ifdef FN_WITH_AVX
  static const bool amx = multiplies_pairs() &&
                          at::cpu::get_cpu_capabilities().at("amx_bf16").toBool() &&
                          at::cpu::init_amx();
  if (amx && b.paired) {
    return cpu::AVX512::multiply_panel_on_amx(a, pitch, rows, b, buffers.panel, adds, buffers.sums,
                                              buffers.amx_rows);
  }
#endif
  static const auto kernel = FN_CPU_KERNEL(cpu_instruction_set(), multiply_panel);
  kernel(a, pitch, rows, b, buffers.panel, adds, buffers.sums);
}

bool takes_pairs(const at::Tensor& a, const at::Tensor& b) {
  return a.scalar_type() == at::kBFloat16 && b.scalar_type() == at::kBFloat16 &&
         a.size(-1) % 2 == 0 && multiplies_pairs();
}

// Whether the kernels can take its rows, as `dtype`, where they lie.
bool has_plain_rows(const at::Tensor& tensor, at::ScalarType dtype) {
  return tensor.scalar_type() == dtype && tensor.stride(-1) == 1 &&
         tensor.stride(-2) * tensor.element_size() % sizeof(float) == 0;
}

at::Tensor with_plain_rows(const at::Tensor& tensor, at::ScalarType dtype) {
  if (has_plain_rows(tensor, dtype)) return tensor;
  return new_output(tensor.sym_sizes(), dtype, tensor).copy_(tensor);
}

// Packing b would take longer than multiplying it by few rows. If b is stored as a weight is, the
// transposed GEMM reads it where it lies, and packs a instead.
bool takes_transposes(const at::Tensor& a, const at::Tensor& b) {
  const bool multiplied_as_it_is = takes_pairs(a, b) || b.scalar_type() == at::kFloat;
  return multiplied_as_it_is && b.stride(-2) == 1 && b.stride(-1) == b.size(-2) &&
         a.size(-2) < b.size(-1) && a.size(-2) <= Panel::kColumns;
}

// A dot product ends with a sum across lanes, which a short one does not pay for. More than four
// rows read b twice.
bool takes_dot_products(const at::Tensor& a, const at::Tensor& b) {
  const int64_t m = a.size(-2);
  const int64_t least_per_row = m <= 4 ? 8 : (takes_pairs(a, b) ? 64 : 16);
  return m <= Panel::kFewRows && a.size(-1) >= least_per_row * m && b.stride(-2) == 1;
}

enum class Way { kPanels, kDots, kTransposes };

// Where a tensor's part of the batch's matrix number `index` starts.
std::byte* matrix_of(const View& view, const View& logits, int64_t index) {
  std::byte* start = view.data;
  for (size_t back = 2; back < logits.sizes.size(); ++back) {
    const int64_t size = logits.sizes[logits.sizes.size() - 1 - back];
    start += index % size * view.step_from_back(back);
    index /= size;
  }
  return start;
}

// A task is some rows of a by one panel's columns. T is the dtype of a, which has plain rows.
template <class T>
class Tasks {
 public:
  Tasks(const at::Tensor& logits, const at::Tensor& a, const at::Tensor& b, Way way)
      : logits_(view_of(logits)),
        a_(view_of(a)),
        b_(view_of(b)),
        m_(a.size(-2)),
        n_(b.size(-1)),
        k_(a.size(-1)),
        panels_(ceil_div(n_, Panel::kColumns)),
        matrices_(logits.numel() / (m_ * n_)),
        way_(way) {
    const int64_t threads = at::get_num_threads();
    int64_t pieces = std::max(ceil_div(m_, kRowsPerTask), ceil_div(threads, matrices_ * panels_));
    // A few tasks, or those of a narrow last panel, would leave threads idle.
    if (matrices_ * panels_ * pieces < kTasksToBalance * threads && m_ >= kRowsToSplit * threads)
      pieces = ceil_div(pieces, threads) * threads;
    rows_ = ceil_div(m_, pieces);
  }

  void run() const {
    const int64_t pieces = ceil_div(m_, rows_);
    const int64_t grain = ceil_div(kMultipliesPerThread, rows_ * Panel::kColumns * k_);
    at::parallel_for(0, matrices_ * pieces * panels_, grain, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        run(task / panels_ / pieces, task / panels_ % pieces * rows_,
            task % panels_ * Panel::kColumns);
      }
    });
  }

 private:
  static constexpr bool kPaired = std::is_same_v<T, at::BFloat16>;
  static constexpr int64_t kDepth = Panel::kDepth * (kPaired ? 2 : 1);

  static void multiply(const T* a, int64_t pitch, int64_t rows, const Panel& b, Buffers& buffers) {
    static const auto pack = FN_CPU_KERNEL(cpu_instruction_set(), pack_panel);
    for (int64_t k = 0; k < b.depth; k += kDepth) {
      Panel piece = b;
      piece.data = b.at(k, 0);
      piece.depth = std::min(kDepth, b.depth - k);
      pack(piece, buffers.panel);
      multiply_packed(reinterpret_cast<const float*>(a + k), pitch, rows, piece, k > 0, buffers);
    }
  }

  void run(int64_t matrix, int64_t first_row, int64_t first_column) const {
    static const auto dot = FN_CPU_KERNEL(cpu_instruction_set(), multiply_few_rows);
    Buffers& buffers = *new (cpu::thread_cache()) Buffers;
    const int64_t rows = std::min(rows_, m_ - first_row);
    const int64_t columns = std::min(Panel::kColumns, n_ - first_column);
    const int64_t step = a_.step_from_back(1);
    const int64_t pitch = step / int64_t{sizeof(float)};
    const T* a = reinterpret_cast<const T*>(matrix_of(a_, logits_, matrix) + first_row * step);
    Panel b{matrix_of(b_, logits_, matrix),
            b_.dtype,
            kPaired,
            k_,
            columns,
            b_.step_from_back(1),
            b_.step_from_back(0)};
    b.data = b.at(0, first_column);
    way_ == Way::kDots ? dot(reinterpret_cast<const float*>(a), pitch, rows, b, buffers.sums)
                       : multiply(a, pitch, rows, b, buffers);
    std::byte* target =
        matrix_of(logits_, logits_, matrix) + first_column * logits_.step_from_back(0);
    if (way_ == Way::kTransposes) {
      static const auto transpose = FN_CPU_KERNEL(cpu_instruction_set(), transpose);
      return transpose(
          {reinterpret_cast<std::byte*>(buffers.sums), Panel::kColumns * sizeof(float)},
          {target + first_row * sizeof(float), logits_.step_from_back(0)}, rows, columns,
          sizeof(float));
    }
    for (int64_t row = 0; row < rows; ++row) {
      std::memcpy(target + (first_row + row) * logits_.step_from_back(1),
                  buffers.sums + row * Panel::kColumns, columns * sizeof(float));
    }
  }

  View logits_;
  View a_;
  View b_;
  int64_t m_;
  int64_t n_;
  int64_t k_;
  int64_t panels_;
  int64_t matrices_;
  Way way_;
  int64_t rows_;  // of a task
};

}  // namespace

void multiply_on_cpu(const at::Tensor& logits, const at::Tensor& a, const at::Tensor& b) {
  const auto run = [&]<class T>(T) {
    const bool dots = takes_dot_products(a, b);
    if (!dots && takes_transposes(a, b))
      return Tasks<T>(logits.mT(), b.mT(), a.mT(), Way::kTransposes).run();
    Tasks<T>(logits, with_plain_rows(a, c10::CppTypeToScalarType<T>::value), b,
             dots ? Way::kDots : Way::kPanels)
        .run();
  };
  takes_pairs(a, b) ? run(at::BFloat16{}) : run(float{});
}

at::Tensor linear_on_cpu(const at::Tensor& rows, const at::Tensor& weight, const at::Tensor& bias) {
  constexpr int64_t kBlockBytes = 16 << 20;
  const at::Tensor result = new_output({rows.size(0), weight.size(0)}, rows.scalar_type(), rows);
  const int64_t most = std::max<int64_t>(kBlockBytes / (4 * (result.size(1) + rows.size(1))), 128);
  const int64_t step = even_piece(rows.size(0), most);
  for (int64_t first = 0; first < rows.size(0); first += step) {
    const at::Tensor some = rows.slice(0, first, first + step);
    const at::Tensor sums = new_output({some.size(0), weight.size(0)}, at::kFloat, rows);
    multiply_on_cpu(sums, some, weight.t());
    result.slice(0, first, first + step).copy_(bias.defined() ? sums.add_(bias) : sums);
  }
  return result;
}

// Without AVX-512, ATen takes a dot product for each element of the result.
bool outruns_aten_in_halves(int64_t multiplications) {
  return cpu_instruction_set() == "AVX2" && multiplications >= 1 << 20;
}

}  // namespace fused_norm
