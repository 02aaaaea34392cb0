// Copies channels-last weights and gradients to contiguous ones in the workspace, and the weights
// back again. The state is always contiguous, so all other stages see only that order.
#ifndef CAME_STEP_CHANNELS_H
#define CAME_STEP_CHANNELS_H

#include "came_step_task.h"

namespace came {

class ChannelStages {
 public:
  __aicore__ inline ChannelStages(const Task& task, const WorkItem& item)
      : shape_(task.job.channelsLast),
        isBack_(item.stage == Stage::TO_CHANNELS_LAST),
        contiguous_(item.units == Units::PARAM ? task.job.param : task.job.grad),
        channelsLast_(contiguous_),
        outputs_(task.job.batch * task.job.rows.length * task.job.cols.length / shape_.channels /
                 shape_.positions),
        unitSize_(shape_.unitOutputs * shape_.unitChannels * shape_.positions),
        offsets_(task.table + (isBack_ ? shape_.toChannelsLast : shape_.toContiguous), unitSize_) {
    channelsLast_.address = item.units == Units::PARAM ? shape_.param : task.gradient;
    InitQueue(in_, 2, unitSize_);
    InitQueue(out_, 2, unitSize_);
    const LocalTensor<int32_t> indices = offsets_.From<int32_t>(0);
    ordered::Muls(indices, indices, ElementBytes(contiguous_), unitSize_);
  }

  __aicore__ inline void Run(int64_t unit) {
    const int32_t pitch = shape_.unitChannels;
    const int64_t parts = CeilDiv(shape_.channels, pitch);
    const int64_t output = unit / parts * shape_.unitOutputs;
    const int64_t channel = unit % parts * pitch;
    const Tile tile{StepLength(output, outputs_, shape_.unitOutputs) * shape_.positions,
                    StepLength(channel, shape_.channels, pitch), pitch};
    const int64_t start = output * shape_.channels * shape_.positions;
    const Window strided{tile, start + channel, shape_.channels};
    const Window flat{OneRow(tile.rows * tile.cols), start + channel * shape_.positions, 0};

    FetchTile(in_, isBack_ ? contiguous_ : channelsLast_, isBack_ ? flat : strided);
    Floats in = in_.DeQue<float>();
    const Floats out = out_.AllocTensor<float>();
    const uint32_t count = (isBack_ ? strided : flat).tile.Count();
    if (IsFloat(contiguous_)) {
      ordered::Gather(out, in, offsets_.From<uint32_t>(0), 0U, count);
    } else {
      ordered::Gather(out.ReinterpretCast<uint16_t>(), in.ReinterpretCast<uint16_t>(),
                      offsets_.From<uint32_t>(0), 0U, count);
    }
    in_.FreeTensor(in);
    SendTile(out_, out, isBack_ ? channelsLast_ : contiguous_, isBack_ ? strided : flat);
  }

 private:
  const ChannelsLast& shape_;
  const bool isBack_;
  const Array& contiguous_;
  Array channelsLast_;
  const int64_t outputs_;
  const int32_t unitSize_;
  Constants offsets_;
  InQueue in_;
  OutQueue out_;
};

}  // namespace came

#endif  // CAME_STEP_CHANNELS_H
