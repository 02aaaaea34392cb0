// The entry of the whole CAME step. It is launched directly, once for each stage that a plan needs.

// No repeat of a strided call reads what another writes. Unless it is told so before its header is
// included, the 950's library puts a memory barrier in every repeat.
#define NO_OVERLAP_IN_MULTI_REPEAT

#include "came_step_factors.h"
#include "came_step_sweeps.h"
#include "came_step_vectors.h"
#include "came_step_whole.h"

namespace came {

// Only two stages use the clip's scale. The others after CLIP read it only if it can say "skip".
__aicore__ inline bool NeedsClip(Stage stage, const Job& job) {
  const bool isDecided = stage > Stage::CLIP && stage <= Stage::VECTOR_STEP;
  return stage == Stage::SECOND_MOMENTS || stage == Stage::VECTOR_STEP ||
         (isDecided && job.skipsNonfinite != 0);
}

// Runs this core's list of work items.
template <typename Worker>
__aicore__ inline void RunItems(Worker& worker, uint64_t table, Stage stage, int64_t work) {
  RecordReader reader;
  int64_t next = work + GetBlockIdx() * static_cast<int64_t>(sizeof(WorkItem));
  do {
    const WorkItem item = reader.Read<WorkItem>(table + next);
    const Job job = reader.Read<Job>(table + item.job);
    const Clip clip = NeedsClip(stage, job) ? reader.Read<Clip>(job.clip) : Clip{1.0F, 0};
    for (int64_t unit = 0; clip.skipped == 0 && unit < item.count; ++unit) {
      worker.Run(job, clip, item.units, item.first + unit);
    }
    next = item.next;
  } while (next != 0);
}

// Each kind of worker divides the unified buffer in its own way.
__aicore__ inline void RunStage(uint64_t table, Stage stage, int64_t work) {
  if (stage == Stage::GRADIENT_SWEEP || stage == Stage::SECOND_GRADIENT_SWEEP) {
    GradientSweep worker(stage == Stage::SECOND_GRADIENT_SWEEP);
    RunItems(worker, table, stage, work);
  } else if (stage == Stage::MOMENTUM_SWEEP) {
    MomentumSweep worker;
    RunItems(worker, table, stage, work);
  } else if (stage == Stage::PARAMETER_SWEEP) {
    ParameterSweep worker;
    RunItems(worker, table, stage, work);
  } else if (stage == Stage::WHOLE_MATRIX) {
    WholeMatrix worker;
    RunItems(worker, table, stage, work);
  } else if (stage == Stage::VECTOR_NORMS || stage == Stage::VECTOR_STEP ||
             stage == Stage::WHOLE_VECTOR) {
    VectorStages worker(stage);
    RunItems(worker, table, stage, work);
  } else {
    FactorStages worker(stage);
    RunItems(worker, table, stage, work);
  }
}

}  // namespace came

// `work` is where the cores' first work items lie, in bytes from the start of the table.
extern "C" __global__ __aicore__ void came_step(GM_ADDR table, int32_t stage, int64_t work) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  const came::NoSaturation guard;
  came::RunStage(reinterpret_cast<uint64_t>(table), static_cast<came::Stage>(stage), work);
}
