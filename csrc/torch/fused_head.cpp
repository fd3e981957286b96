#include "torch/fused_head.h"

#include "core/device.h"
#include "gemm/plan/ping_pong.h"
#include "torch/execute.h"
#include "torch/gemm.h"

#ifdef FN_WITH_CUDA
#include "gemm/sm90/launch.h"
#include "torch/cuda_stream.h"
#endif

namespace fused_norm {

#ifdef FN_WITH_CUDA
namespace {

// For copies of the operands and for the slices' summaries, beside what the allocator rounds up.
constexpr int64_t kHeadBytes = 56'000'000;

// One allocation for several arrays, which is all that a call of few tokens can afford.
class Scratch {
 public:
  template <class T>
  void reserve(T*& array, int64_t count) {
    arrays_.emplace_back(reinterpret_cast<void**>(&array), bytes_);
    bytes_ += ceil_div(count * int64_t{sizeof(T)}, kAlignment) * kAlignment;
  }

  void allocate(const at::Tensor& like) {
    memory_ = new_output({bytes_}, at::kByte, like);
    for (const auto& [array, offset] : arrays_)
      *array = memory_.mutable_data_ptr<uint8_t>() + offset;
  }

 private:
  static constexpr int64_t kAlignment = 256;

  c10::SmallVector<std::pair<void**, int64_t>, 4> arrays_;
  int64_t bytes_ = 0;
  at::Tensor memory_;
};

// A positive scale of no extreme size is left to the exponential's own factor.
void describe_logits(Head& head, const HeadCall& call) {
  const double factor = call.shared_factor();
  const double scale = call.softcap ? call.scale / *call.softcap : call.scale * factor;
  const bool deferred = !call.softcap && scale > 0x1p-60 && scale < 0x1p60;
  head.rounds = call.round_logits;
  head.caps = call.softcap.has_value();
  head.multiplier = deferred ? 1 : call.softcap ? normal_float(scale) : static_cast<float>(scale);
  head.unit = static_cast<float>(call.softcap ? *call.softcap * factor : deferred ? scale : 1);
  head.temperature = call.temperature < Head::kLeastTemperature ? 0 : 1;
}

// What the memory of a call grows with.
struct Appetite {
  int64_t most_tokens;
  int64_t slice_bytes;  // for each token
  bool packs = false;   // the rows
};

// Cuts the tokens into pieces that fit the memory, and calls run(job, problem, plan, head, first
// token).
template <class Run>
bool for_each_piece(const HeadCall& call, Head head, const Appetite& appetite, Run run) {
  if (!call.input.is_cuda()) return false;
  const at::Tensor rows = call.rows();
  const int64_t tokens = rows.size(0);
  const bool copies = !is_addressable(rows, -1);
  const int64_t row_bytes = (copies + appetite.packs) * rows.size(1) * rows.element_size();
  GemmOperands job{rows, call.weight.t(), {.bias = call.bias}};
  const int64_t budget = kHeadBytes - bytes_to_copy(job.b);
  const int64_t fitting = row_bytes == 0 ? tokens : budget * 5 / 8 / row_bytes;
  // In whole row blocks, and evenly.
  const int64_t steps = std::min(appetite.most_tokens, fitting) / TokenGather::kStep;
  const int64_t step = TokenGather::kStep * even_piece(ceil_div(tokens, TokenGather::kStep),
                                                       std::max<int64_t>(steps, 1));

  if (step < tokens) job.a = rows.narrow(0, 0, step);
  GemmProblem problem = problem_of(job, 1);
  problem.many_steps =
      head.goal != Head::Goal::kScore || call.temperatures.defined() || call.round_logits;
  problem.max_slices = static_cast<int>(std::clamp<int64_t>(
      (budget / problem.m - row_bytes) / appetite.slice_bytes, 1, Head::kMaxSlices));
  if (plan_for(problem, rows.device()).kind == GemmKind::kWorkspace) return false;

  describe_logits(head, call);
  at::Tensor temperatures = call.temperatures;
  if (temperatures.defined()) {
    if (temperatures.scalar_type() == at::kDouble) temperatures = temperatures.to(at::kFloat);
    temperatures = temperatures.expand(call.input.sizes().slice(0, call.input.dim() - 1)).flatten();
    head.temperature_dtype = view_of(temperatures).dtype;
    head.temperature_step = temperatures.stride(0) * temperatures.element_size();
  }
  job.b = addressable(job.b);
  for (int64_t first = 0; first < tokens; first += step) {
    head.tokens = static_cast<int>(problem.m = std::min(step, tokens - first));
    job.a = step < tokens ? rows.narrow(0, first, problem.m) : rows;
    if (copies) job.a = aligned_copy(job.a);
    if (temperatures.defined())
      head.temperatures = view_of(temperatures).data + first * head.temperature_step;
    with_fitting_clusters([&] {
      GemmPlan plan = plan_for(problem, rows.device(), GemmKind::kReduce);
      if (head.goal == Head::Goal::kScore && gains_by_ping_pong(plan, problem))
        plan = plan_control().last_gemm.emplace(as_ping_pong(plan, static_cast<int>(problem.n)));
      head.slices = plan.slices;
      run(job, problem, plan, head, first);
    });
  }
  return true;
}

// Fewer rows need more slices to fill the card. Returns the most that any count has.
int plan_schedules(TokenGather& gather, GemmProblem problem, const GemmPlan& whole,
                   const DeviceFacts& device) {
  if (is_ping_pong(whole)) problem.max_slices /= 2;
  int most = 0;
  for (int i = 1; i <= ceil_div(gather.tokens, TokenGather::kStep); ++i) {
    problem.m = std::min(i * TokenGather::kStep, gather.tokens);
    GemmPlan plan = whole;
    if (problem.m < gather.tokens) {
      plan = plan_gemm(problem, device,
                       {.kind = whole.kind, .groups = whole.groups, .m_blocks = whole.m_blocks});
      if (is_ping_pong(whole)) plan = as_ping_pong(plan, static_cast<int>(problem.n));
    }
    gather.schedules[i] = {
        TileScheduler(plan, 1, static_cast<int>(problem.m), static_cast<int>(problem.n)),
        plan.slices};
    most = std::max(most, plan.slices);
  }
  return most;
}

}  // namespace

bool score_in_gemm(const HeadCall& call, const LogProbMerge& merge, bool skips) {
  // Fewer tokens wait for the weights' bytes however many are ignored.
  skips = skips && merge.tokens > TokenGather::kStep && call.input.size(-1) % 8 == 0;
  const Appetite appetite{skips ? TokenGather::kMaxTokens : 1 << 18, sizeof(Partial), skips};
  return for_each_piece(call, {.goal = Head::Goal::kScore, .entropy = merge.entropies != nullptr},
                        appetite,
                        [&](const GemmOperands& job, const GemmProblem& problem,
                            const GemmPlan& plan, Head head, int64_t first) {
                          const CurrentStream stream(job.a.device());
                          LogProbMerge piece = narrowed(merge, first, head.tokens);
                          TokenGather gather{piece.targets, merge.ignore_index, head.tokens};
                          Scratch scratch;
                          if (skips) {
                            head.slices = plan_schedules(gather, problem, plan, stream.facts());
                            gather.row_bytes = static_cast<int>(2 * problem.k);
                            gather.row_step = 2 * job.a.stride(0);
                            gather.rows = view_of(job.a).data;
                            scratch.reserve(gather.packed, problem.m * gather.row_bytes);
                            scratch.reserve(gather.order, head.tokens);
                            scratch.reserve(gather.live, 1);
                          }
                          scratch.reserve(head.partials, problem.m * head.slices);
                          scratch.allocate(job.a);
                          head.targets = piece.targets;
                          head.live = gather.live;
                          head.order = gather.order;
                          head.packed = gather.packed;
                          piece.partials = head.partials;
                          piece.slices = plan.slices;
                          if (skips) cuda::launch_gather(gather, stream);
                          run_fused(job, plan, &head);
                          cuda::launch_merge(piece, head.live, stream);
                        });
}

bool choose_in_gemm(const HeadCall& call, const TokenChoice& choice, const Tensors& outputs) {
  if (choice.k > Head::kMaxK) return false;
  const bool draws = choice.randomness.defined();
  const at::Tensor randomness = draws ? choice.randomness.to(at::kLong).contiguous() : at::Tensor();
  const int64_t summary = choice.k ? Head::kListLength * sizeof(Candidate) : kBox * sizeof(float);
  // 4096 tokens leave the lists room for the slices that fill a card.
  const Appetite appetite{choice.k ? 4096 : 1 << 15, summary + int64_t{sizeof(Shortlist)}};
  return for_each_piece(
      call,
      {.goal = choice.k ? Head::Goal::kSelect : Head::Goal::kDraw,
       .k = static_cast<int>(choice.k.value_or(0)),
       .may_be_greedy = choice.may_be_greedy},
      appetite,
      [&](const GemmOperands& job, const GemmProblem& problem, const GemmPlan& plan, Head head,
          int64_t first) {
        const int64_t places = problem.m * head.slices;
        Scratch scratch;
        scratch.reserve(head.shortlists, places);
        if (choice.k) {
          scratch.reserve(head.lists, places * Head::kListLength);
          scratch.reserve(head.bounds, problem.m * Head::kMaxK);
        } else {
          scratch.reserve(head.boxes, places * kBox);
        }
        scratch.allocate(job.a);
        if (draws) head.randomness = randomness.const_data_ptr<int64_t>() + first * Head::kDraws;
        head.scores = outputs[0].mutable_data_ptr<float>() + first * (draws ? 1 : head.k);
        head.indices = outputs[1].mutable_data_ptr<int64_t>() + first * (draws ? 1 : head.k);
        if (outputs.size() > 2) head.log_sums = outputs[2].mutable_data_ptr<float>() + first;
        const CurrentStream stream(job.a.device());
        if (choice.k) cuda::launch_clear_bounds(head, stream);
        run_fused(job, plan, &head);
        cuda::launch_choice(head, stream);
      });
}

#else

bool score_in_gemm(const HeadCall&, const LogProbMerge&, bool) {
  return false;
}

bool choose_in_gemm(const HeadCall&, const TokenChoice&, const Tensors&) {
  return false;
}

#endif

}  // namespace fused_norm
