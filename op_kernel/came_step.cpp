// The entry of the whole CAME step. It is launched directly, a few times for all parameters.

// No repeat of a strided call reads what another writes. Unless it is told so before its header is
// included, the 950's library puts a memory barrier in every repeat.
#define NO_OVERLAP_IN_MULTI_REPEAT

#include "came_step_channels.h"
#include "came_step_factors.h"
#include "came_step_stacks.h"
#include "came_step_sweeps.h"
#include "came_step_vectors.h"

namespace came {

// Each kind of worker divides the unified buffer in its own way, to suit the job. With the table's
// reader, none has more than 6 inbound buffers: on A2/A3 each takes an event id, and the ids from 6
// on are reserved.
template <typename Worker>
__aicore__ inline void RunUnits(Task& task, const WorkItem& item) {
  Worker worker(task, item);
  for (int64_t unit = item.first; unit < item.first + item.count; ++unit) {
    worker.Run(unit);
  }
}

__aicore__ inline void RunItem(Task& task, const WorkItem& item) {
  switch (item.stage) {
    case Stage::TO_CONTIGUOUS:
    case Stage::TO_CHANNELS_LAST:
      return RunUnits<ChannelStages>(task, item);
    case Stage::GRADIENT_SWEEP:
    case Stage::SECOND_GRADIENT_SWEEP:
      return RunUnits<GradientSweep>(task, item);
    case Stage::MOMENTUM_SWEEP:
      return RunUnits<MomentumSweep>(task, item);
    case Stage::PARAMETER_SWEEP:
      return RunUnits<ParameterSweep>(task, item);
    case Stage::VECTOR_NORMS:
    case Stage::VECTOR_STEP:
    case Stage::WHOLE_VECTOR:
      return RunUnits<VectorStages>(task, item);
    case Stage::STACK_NORMS:
    case Stage::STACK_STEP:
    case Stage::WHOLE_STACK:
      return RunUnits<StackStages>(task, item);
    default:
      return RunUnits<FactorStages>(task, item);
  }
}

// An item may read what the one before it has stored, and divides the buffer anew.
__aicore__ inline void FinishItem() {
  PipeBarrier<PIPE_ALL>();
  GetTPipePtr()->Reset();
}

__aicore__ inline void RunList(uint64_t table, int64_t first) {
  Task task;
  WorkItem item = TableReader(table).ReadFirst(task, first);
  for (bool isLast = false; !isLast;) {
    FinishItem();
    isLast = item.next == 0;
    TableReader reader(table);
    if (!isLast) {
      reader.FetchItem(item.next);
    }
    if (task.Steps()) {
      RunItem(task, item);
    }
    if (!isLast) {
      item = reader.ReadNext(task);
    }
  }
}

}  // namespace came

// The first items of `lists` lists of work lie side by side at the place `work`. There is usually
// one list for each core, but a stream may be allowed fewer cores than the plan was made for.
extern "C" __global__ __vector__ void came_step(GM_ADDR table, int64_t work, int64_t lists) {
  AscendC::TPipe pipe;
  const came::NoSaturation guard;
  for (int64_t list = AscendC::GetBlockIdx(); list < lists; list += AscendC::GetBlockNum()) {
    came::RunList(reinterpret_cast<uint64_t>(table), work + list * sizeof(came::WorkItem));
    came::FinishItem();
  }
}
