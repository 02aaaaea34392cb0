// One core's unified buffer: how it is shared out, what it holds, and who touched it last.
#pragma once

#include <deque>
#include <vector>

#include "pipes.h"

namespace emu {

constexpr uint64_t BLOCK = 32;
// Makes a NaN of every float type.
constexpr uint8_t POISON = 0xFF;

inline uint64_t RoundToBlocks(uint64_t bytes) { return (bytes + BLOCK - 1) / BLOCK * BLOCK; }

// Bytes of the buffer, and for each a mark that is 1 if its value is arbitrary.
struct Span {
  uint8_t* data;
  uint8_t* arbitrary;
  Span operator+(uint64_t bytes) const { return {data + bytes, arbitrary + bytes}; }
};

// The bytes that a call touches through one operand: rows of a copy, or repeats of a vector call.
struct Footprint {
  Local at;
  uint64_t bytes;  // Of each repeat.
  uint64_t repeats = 1;
  uint64_t pitch = 0;           // From one repeat to the next.
  uint64_t blockPitch = BLOCK;  // From one block of a repeat to the next.
  uint64_t alignment = BLOCK;

  bool Gapless() const { return blockPitch == BLOCK || bytes <= BLOCK; }
  // How far the first repeat reaches, and how far all do.
  uint64_t RepeatReach() const {
    const uint64_t last = (bytes - 1) / BLOCK;
    return Gapless() ? bytes : blockPitch == 0 ? BLOCK : last * blockPitch + bytes - last * BLOCK;
  }
  uint64_t Reach() const { return (repeats - 1) * pitch + RepeatReach(); }
};

// The memory behind the buffer. Each core leaves it as it found it, so that a launch pays only for
// the bytes that it uses.
struct BufferStorage {
  std::vector<uint8_t> data;
  std::vector<uint8_t> arbitrary;
  // For reads and for writes, for each pipe and each block: the latest call that touched it.
  std::vector<Tick> lastAccess[2][PIPE_COUNT];
};

class UnifiedBuffer {
 public:
  // Unless it `computes`, there are no marks, and accesses are not ordered against each other.
  UnifiedBuffer(const Chip& chip, Pipes& pipes, BufferStorage& storage, bool computes)
      : chip_(chip), pipes_(pipes), storage_(storage), computes_(computes) {}
  ~UnifiedBuffer() { Reset(); }

  // The most that has been shared out at once.
  uint64_t Used() const { return mostUsed_; }
  // Gives up all buffers and queues.
  void Reset();

  int NewQueue(Call call, bool inbound, int depth, int buffers, uint32_t bytes);
  Local NewScratch(Call call, uint32_t bytes);
  Local Allocate(Call call, int queue);
  void Enqueue(Call call, int queue, Local tensor);
  Local Dequeue(Call call, int queue);
  void Free(Call call, int queue, Local tensor);
  void CheckEnd() const;

  // A call checks all of its operands, and then records them. Check gives where the operand starts.
  Span Check(const Issued& by, const Footprint& footprint, bool write);
  void Record(const Issued& by, const Footprint& footprint, bool write);
  Span Access(const Issued& by, const Footprint& footprint, bool write);
  // Without computing, a write leaves zeros. This says that the caller will put real values there.
  void KeepValues(const Footprint& footprint);

  // These take a tensor that has passed Check.
  uint64_t Address(Local tensor) const { return buffers_[tensor.buffer].start + tensor.offset; }
  bool InInboundQueue(Local tensor) const;

 private:
  enum class State { SCRATCH, FREE, ALLOCATED, QUEUED, DEQUEUED };

  struct Buffer {
    uint64_t start;
    uint64_t bytes;
    int queue;
    State state;
    uint32_t lease = 0;
    Signal handover{};           // Given by the latest EnQue or FreeTensor.
    Call taken{};                // The latest AllocTensor.
    Clock latest[2]{};           // Each pipe's latest read and write of any of its blocks.
    uint64_t accessedBytes = 0;  // No call has gone further.
    uint64_t writtenBytes = 0;   // All beyond is blank.
  };

  struct Queue {
    Pipe producer;
    Pipe consumer;
    size_t depth;
    std::deque<int> free;
    std::deque<int> queued;
  };

  int Carve(Call call, uint32_t bytes, int queue);
  Queue& FindQueue(Call call, int queue);
  Buffer& Held(Call call, Local tensor);
  Buffer& HeldFrom(Call call, int queue, Local tensor);
  uint8_t Blank() const { return computes_ ? POISON : 0; }
  void Wipe(Buffer& buffer);
  void CheckOrder(const Issued& by, const Footprint& footprint, bool write) const;

  const Chip& chip_;
  Pipes& pipes_;
  BufferStorage& storage_;
  bool computes_;
  uint64_t used_ = 0;
  uint64_t mostUsed_ = 0;
  uint32_t leases_ = 0;
  int queueBuffers_ = 0;
  // Of the outbound queues, and of the inbound ones.
  int heldTensors_[2]{};
  int freedTensors_[2]{};  // Each keeps an event id until its buffer is given out again.
  std::vector<Buffer> buffers_;
  std::vector<Queue> queues_;
};

}  // namespace emu
