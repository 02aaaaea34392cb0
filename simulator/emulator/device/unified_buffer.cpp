// How the unified buffer is shared out: buffers and queues.
#include "unified_buffer.h"

#include <algorithm>

#include "fault.h"

namespace emu {
namespace {

constexpr size_t MAX_BUFFERS = 64;
constexpr int MAX_QUEUE_BUFFERS = 28;  // Each takes a mutex id.
constexpr int MAX_HELD_TENSORS = 8;    // Each takes an event id.
constexpr int NO_QUEUE = -1;

}  // namespace

void UnifiedBuffer::Reset() {
  for (Buffer& buffer : buffers_) {
    Wipe(buffer);
    for (int write = 0; write < 2; ++write) {
      for (int pipe = 0; pipe < PIPE_COUNT; ++pipe) {
        if (buffer.latest[write][pipe] != 0) {
          std::fill_n(storage_.lastAccess[write][pipe].data() + buffer.start / BLOCK,
                      RoundToBlocks(buffer.accessedBytes) / BLOCK, 0);
        }
      }
    }
  }
  buffers_.clear();
  queues_.clear();
  used_ = queueBuffers_ = freedTensors_[0] = freedTensors_[1] = 0;
}

int UnifiedBuffer::Carve(Call call, uint32_t bytes, int queue) {
  const uint64_t size = RoundToBlocks(bytes);
  if (used_ + size > chip_.ubBytes) {
    Raise(
        Fault::OVERFLOWN, call,
        "the buffers need " + Str(used_ + size) + " bytes, and the core has " + Str(chip_.ubBytes));
  }
  if (buffers_.size() == MAX_BUFFERS ||
      (queue != NO_QUEUE && chip_.soc == Soc::ASCEND_950 && ++queueBuffers_ > MAX_QUEUE_BUFFERS)) {
    Raise(Fault::OVERFLOWN, call, "a core has at most 64 buffers, and on the 950 28 in queues");
  }
  buffers_.push_back({used_, size, queue, queue == NO_QUEUE ? State::SCRATCH : State::FREE});
  used_ += size;
  mostUsed_ = std::max(mostUsed_, used_);
  if (storage_.data.size() < used_) {
    storage_.data.resize(used_, Blank());
    storage_.arbitrary.resize(computes_ ? used_ : 0, 1);
    for (auto& ofPipes : storage_.lastAccess) {
      for (std::vector<Tick>& ticks : ofPipes) {
        ticks.resize(computes_ ? used_ / BLOCK : 0);
      }
    }
  }
  return static_cast<int>(buffers_.size()) - 1;
}

int UnifiedBuffer::NewQueue(Call call, bool inbound, int depth, int buffers, uint32_t bytes) {
  const int id = static_cast<int>(queues_.size());
  queues_.push_back({inbound ? MTE2 : V, inbound ? V : MTE3, static_cast<size_t>(depth), {}, {}});
  for (int i = 0; i < buffers; ++i) {
    queues_.back().free.push_back(Carve(call, bytes, id));
  }
  return id;
}

Local UnifiedBuffer::NewScratch(Call call, uint32_t bytes) {
  const int id = Carve(call, bytes, NO_QUEUE);
  return {id, buffers_[id].lease = ++leases_, 0};
}

UnifiedBuffer::Queue& UnifiedBuffer::FindQueue(Call call, int queue) {
  if (queue < 0 || static_cast<size_t>(queue) >= queues_.size()) {
    Raise(Fault::QUEUE, call, "the queue has had no InitBuffer");
  }
  return queues_.at(queue);
}

UnifiedBuffer::Buffer& UnifiedBuffer::Held(Call call, Local tensor) {
  if (tensor.buffer < 0 || static_cast<size_t>(tensor.buffer) >= buffers_.size()) {
    Raise(Fault::QUEUE, call, "the tensor has no buffer");
  }
  Buffer& buffer = buffers_.at(tensor.buffer);
  if (buffer.state == State::FREE || buffer.lease != tensor.lease) {
    Raise(Fault::QUEUE, call, "the tensor has been freed");
  }
  if (buffer.state == State::QUEUED) {
    Raise(Fault::QUEUE, call, "the tensor is in its queue, and needs a DeQue");
  }
  return buffer;
}

UnifiedBuffer::Buffer& UnifiedBuffer::HeldFrom(Call call, int queue, Local tensor) {
  Buffer& buffer = Held(call, tensor);
  if (buffer.queue != queue || tensor.offset != 0) {
    Raise(Fault::QUEUE, call, "the tensor is not one that this queue gave out");
  }
  return buffer;
}

void UnifiedBuffer::Wipe(Buffer& buffer) {
  std::fill_n(storage_.data.data() + buffer.start, buffer.writtenBytes, Blank());
  if (computes_) {
    std::fill_n(storage_.arbitrary.data() + buffer.start, buffer.writtenBytes, 1);
  }
  buffer.writtenBytes = 0;
}

Local UnifiedBuffer::Allocate(Call call, int queue) {
  Queue& from = FindQueue(call, queue);
  if (from.free.empty()) {
    Raise(Fault::QUEUE, call, "all of the queue's buffers are in use");
  }
  int& held = heldTensors_[from.producer == MTE2];
  if (++held > MAX_HELD_TENSORS && chip_.soc == Soc::ASCEND_A2) {
    Raise(Fault::QUEUE, call, "the queues of one position may have at most 8 tensors in use");
  }
  const int id = from.free.front();
  from.free.pop_front();
  Buffer& buffer = buffers_[id];
  freedTensors_[from.producer == MTE2] -= buffer.lease != 0;
  buffer.state = State::ALLOCATED;
  buffer.taken = call;
  pipes_.Wait(from.producer, buffer.handover);
  Wipe(buffer);
  return {id, buffer.lease = ++leases_, 0};
}

void UnifiedBuffer::Enqueue(Call call, int queue, Local tensor) {
  Queue& into = FindQueue(call, queue);
  Buffer& buffer = HeldFrom(call, queue, tensor);
  if (into.queued.size() == into.depth) {
    Raise(Fault::QUEUE, call, "the queue is full at its depth of " + Str(into.depth));
  }
  buffer.state = State::QUEUED;
  buffer.handover = pipes_.SignalOf(into.producer);
  into.queued.push_back(tensor.buffer);
}

Local UnifiedBuffer::Dequeue(Call call, int queue) {
  Queue& from = FindQueue(call, queue);
  if (from.queued.empty()) {
    Raise(Fault::QUEUE, call, "the queue is empty");
  }
  const int id = from.queued.front();
  from.queued.pop_front();
  buffers_[id].state = State::DEQUEUED;
  pipes_.Wait(from.consumer, buffers_[id].handover);
  return {id, buffers_[id].lease, 0};
}

void UnifiedBuffer::Free(Call call, int queue, Local tensor) {
  Queue& into = FindQueue(call, queue);
  Buffer& buffer = HeldFrom(call, queue, tensor);
  buffer.state = State::FREE;
  --heldTensors_[into.producer == MTE2];
  if (++freedTensors_[into.producer == MTE2] > MAX_HELD_TENSORS && chip_.soc == Soc::ASCEND_A2) {
    Raise(Fault::QUEUE, call,
          "the queues of one position have event ids for only 8 freed buffers that await reuse");
  }
  buffer.handover = pipes_.SignalOf(into.consumer);
  into.free.push_back(tensor.buffer);
}

void UnifiedBuffer::CheckEnd() const {
  for (const Buffer& buffer : buffers_) {
    if (buffer.state != State::FREE && buffer.state != State::SCRATCH) {
      Raise(Fault::QUEUE, buffer.taken, "the tensor is never freed");
    }
  }
}

}  // namespace emu
