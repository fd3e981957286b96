// The one GEMM kernel: the scheduler hands out tasks, the mainloop multiplies their tiles, and an
// epilogue takes each tile from the accumulator.
#pragma once

#include "gemm/sm90/kernels.h"
#include "gemm/sm90/mainloop.cuh"

namespace fused_norm::cuda {

// Named barriers, one for each warpgroup: for its turn at the tensor cores, and for its epilogue.
inline constexpr int kTurnBarriers = 1;
inline constexpr int kEpilogueBarriers = 3;

// What an epilogue has unless it says otherwise. It adds `Arguments`, `Operands` (see Mainloop),
// kTile, a constructor (arguments, shared, warp), and begin(task), multiply(mainloop) and
// take_tile(mainloop, first_column, pass).
struct EpilogueDefaults {
  static constexpr int kPasses = 1;  // over a task's columns
  static constexpr bool kResident = false;
  // Whether a task is one tile. Then blocks are persistent; otherwise each has a single task.
  static constexpr bool kOneTile = false;
  static constexpr bool kPersistent = false;  // though a task is more; a block may then have none
  // If not 0, the producer is a whole warpgroup and leaves each consumer thread so many registers.
  static constexpr int kRegisters = 0;
  // Whether two warpgroups take a block's tasks in turn, so that one's epilogue runs under the
  // other's WGMMAs. Then multiply also takes what to call under its last ones.
  static constexpr bool kPingPong = false;

  template <class Arguments>
  static FN_KERNEL const TileScheduler& scheduler(const Arguments& arguments) {
    return arguments.scheduler;
  }
  // Runs in every thread, before the block's first barrier.
  template <class Arguments>
  static FN_KERNEL void initialize(const Arguments&, std::byte*) {}
  // Tiles from this column on are not multiplied, and only the last pass takes them.
  template <class Arguments>
  static FN_KERNEL int live_end(const Arguments&, const Task& task) {
    return task.end_column;
  }
  // Runs in the producer, after each tile's loads.
  template <class Arguments, class Ring>
  static FN_KERNEL void load_for_tile(const Arguments&, Ring&, const Task&, int) {}

  template <class Ring>
  FN_KERNEL void start(const Ring&) const {}
  FN_KERNEL void end_pass(const Task&, int) const {}
  FN_KERNEL void close() const {}
};

template <class Epilogue, class Ring>
FN_KERNEL void run_producer(const typename Epilogue::Arguments& arguments, Ring& mainloop) {
  const TileScheduler& scheduler = Epilogue::scheduler(arguments);
#pragma unroll 1
  for (uint32_t index = blockIdx.x; index < scheduler.tasks(); index += gridDim.x) {
    const Task task = scheduler.task(index);
    const typename Epilogue::Operands operands(arguments, task);
    if constexpr (Epilogue::kResident) mainloop.load_resident(operands, task.first_row);
    const int end = Epilogue::live_end(arguments, task);
#pragma unroll 1
    for (int pass = 0; pass < Epilogue::kPasses; ++pass) {
#pragma unroll 1
      for (int first = task.first_column; first < end; first += Epilogue::kTile) {
        mainloop.load_tile(operands, task.first_row, first);
        Epilogue::load_for_tile(arguments, mainloop, task, first);
      }
    }
  }
}

template <class Epilogue, class Ring>
FN_KERNEL void run_consumer(const typename Epilogue::Arguments& arguments, Ring& mainloop,
                            std::byte* shared) {
  Epilogue epilogue(arguments, shared, mainloop.warp());
  epilogue.start(mainloop);
  const TileScheduler& scheduler = Epilogue::scheduler(arguments);
  const uint32_t tasks = scheduler.tasks();
  uint32_t index = blockIdx.x;
  if (Epilogue::kPersistent && index >= tasks) return;
#pragma unroll 1
  do {
    const Task task = scheduler.task(index);
    index += gridDim.x;
    epilogue.begin(task);
    const int live_end = Epilogue::live_end(arguments, task);
#pragma unroll 1
    for (int pass = 0; pass < Epilogue::kPasses; ++pass) {
      const bool last_pass = pass == Epilogue::kPasses - 1;
      const int end = last_pass ? task.end_column : live_end;
      int first = task.first_column;
#pragma unroll 1
      do {
        if (Epilogue::kPasses == 1 || first < live_end) epilogue.multiply(mainloop);
        const bool last_tile = Epilogue::kOneTile || end - first <= Epilogue::kTile;
        if (index >= tasks && last_pass && last_tile) ptx::let_next_kernel_start();
        epilogue.take_tile(mainloop, first, pass);
      } while (!Epilogue::kOneTile && (first += Epilogue::kTile) < end);
      epilogue.end_pass(task, pass);
    }
  } while ((Epilogue::kOneTile || Epilogue::kPersistent) && index < tasks);
  epilogue.close();
}

// With kPingPong, a block runs its tasks two at a time, and their tiles alternate. So that both
// have as many, the last slice is filled up with tiles outside the matrix.
template <class Epilogue, class Ring>
FN_KERNEL void produce_in_turns(const typename Epilogue::Arguments& arguments, Ring& mainloop) {
  const TileScheduler& scheduler = Epilogue::scheduler(arguments);
  const uint32_t tasks = scheduler.tasks();
  const int columns = scheduler.columns();
#pragma unroll 1
  for (uint32_t index = blockIdx.x; index < tasks; index += 2 * gridDim.x) {
    const int groups = index + gridDim.x < tasks ? 2 : 1;
    const Task first = scheduler.task(index);
    const Task second = scheduler.task(index + (groups - 1) * gridDim.x);
    const typename Epilogue::Operands operands(arguments, first);  // the same for both
#pragma unroll 1
    for (int column = 0; column < columns; column += Epilogue::kTile) {
#pragma unroll 1
      for (int group = 0; group < groups; ++group) {
        mainloop.load_tile(operands, group == 0 ? first.first_row : second.first_row,
                           (group == 0 ? first.first_column : second.first_column) + column);
      }
    }
  }
}

template <class Epilogue, class Ring>
FN_KERNEL void consume_in_turns(const typename Epilogue::Arguments& arguments, Ring& mainloop,
                                std::byte* shared) {
  Epilogue epilogue(arguments, shared, mainloop.warp());
  const TileScheduler& scheduler = Epilogue::scheduler(arguments);
  const int group = mainloop.warp() / kGroupWarps;
  const uint32_t tasks = scheduler.tasks();
#pragma unroll 1
  for (uint32_t index = blockIdx.x + group * gridDim.x; index < tasks; index += 2 * gridDim.x) {
    const Task task = scheduler.task(index);
    epilogue.begin(task);
    const bool has_next = index + gridDim.x < tasks;
    const bool alternates = group == 1 || has_next;
    int column = 0;
    bool last;
#pragma unroll 1
    do {
      last = Epilogue::kOneTile || column + Epilogue::kTile == scheduler.columns();
      if (column == 0 ? index >= gridDim.x : alternates) {
        mainloop.skip_tile();
        ptx::barrier_sync(kTurnBarriers + group, 2 * kGroupThreads);
      }
      epilogue.multiply(mainloop, [&] {
        if (last ? has_next : alternates)
          ptx::barrier_arrive(kTurnBarriers + 1 - group, 2 * kGroupThreads);
      });
      if (last && index + 2 * gridDim.x >= tasks) ptx::let_next_kernel_start();
      epilogue.take_tile(mainloop, task.first_column + column, 0);
      column += Epilogue::kTile;
    } while (!last);
    epilogue.end_pass(task, 0);
  }
  epilogue.close();
}

template <class Epilogue>
FN_KERNEL void run_gemm(const typename Epilogue::Arguments& arguments) {
  extern __shared__ __align__(1024) std::byte shared[];
  using Ring = Mainloop<Epilogue::kTile, Epilogue::kResident, Epilogue::kPingPong>;
  if (Ring::is_producer()) Epilogue::Operands::prefetch_maps(arguments);
  Epilogue::initialize(arguments, shared);
  Ring mainloop(arguments.plan, arguments.gemm.k, shared);
  if (mainloop.is_consumer()) {
    if constexpr (Epilogue::kRegisters > 0) ptx::take_registers<Epilogue::kRegisters>();
    if constexpr (Epilogue::kPingPong) {
      consume_in_turns<Epilogue>(arguments, mainloop, shared);
    } else {
      run_consumer<Epilogue>(arguments, mainloop, shared);
    }
  } else {
    // Two consumer warpgroups and this one share three times the 168 that each starts with.
    if constexpr (Epilogue::kRegisters > 0)
      ptx::give_up_registers<504 - 2 * Epilogue::kRegisters>();
    if constexpr (Epilogue::kPingPong && !Epilogue::kOneTile) {
      if (Ring::is_producer()) produce_in_turns<Epilogue>(arguments, mainloop);
    } else {
      if (Ring::is_producer()) run_producer<Epilogue>(arguments, mainloop);
    }
  }
  mainloop.settle();
}

}  // namespace fused_norm::cuda
