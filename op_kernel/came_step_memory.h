// The step's loads and stores. Dtypes are values in the table, so that one binary and one launch
// serve any mixture of them; a buffer has room for floats, whatever it holds.
#ifndef CAME_STEP_MEMORY_H
#define CAME_STEP_MEMORY_H

#include "came_step_rounding.h"
#include "came_step_tile.h"

namespace came {

using InQueue = TQue<TPosition::VECIN, 2>;
using OutQueue = TQue<TPosition::VECOUT, 1>;

template <typename T>
__aicore__ inline GlobalTensor<T> GlobalAt(uint64_t address, int64_t index) {
  return Global<T>(reinterpret_cast<GM_ADDR>(address))[index];
}

template <typename Queue>
__aicore__ inline void InitQueue(Queue& queue, uint8_t buffers, int32_t floats) {
  GetTPipePtr()->InitBuffer(queue, buffers, floats * sizeof(float));
}

// Starts to load `count` floats.
__aicore__ inline void FetchFloats(InQueue& queue, uint64_t address, int64_t index, int32_t count) {
  Fetch(queue, GlobalAt<float>(address, index), Contiguous<float>(count));
}

// Loads `count` floats into a tensor that the caller must free.
__aicore__ inline Floats TakeFloats(InQueue& queue, uint64_t address, int64_t index,
                                    int32_t count) {
  FetchFloats(queue, address, index, count);
  return queue.DeQue<float>();
}

// Stores and frees a tensor of the queue.
__aicore__ inline void SendFloats(OutQueue& queue, const Floats& tensor, uint64_t address,
                                  int64_t index, int32_t count) {
  queue.EnQue(tensor);
  Floats ready = queue.DeQue<float>();
  DataCopyPad(GlobalAt<float>(address, index), ready, Contiguous<float>(count));
  queue.FreeTensor(ready);
}

// Stores a copy of any tensor.
__aicore__ inline void StoreFloats(OutQueue& queue, const Floats& values, uint64_t address,
                                   int64_t index, int32_t count) {
  const Floats copy = queue.AllocTensor<float>();
  ordered::Muls(copy, values, 1.0F, count);
  SendFloats(queue, copy, address, index, count);
}

__aicore__ inline Floats AllocZeros(OutQueue& queue, int32_t count) {
  const Floats zeros = queue.AllocTensor<float>();
  ordered::Duplicate(zeros, 0.0F, count);
  return zeros;
}

// Stores a decision where later launches, and the host, look for it.
__aicore__ inline void StoreClip(OutQueue& queue, const Clip& clip, const Job& job) {
  const Floats out = queue.AllocTensor<float>();
  ordered::Duplicate(out.ReinterpretCast<int32_t>(), static_cast<int32_t>(clip.skipped), 2);
  ordered::Duplicate(out, clip.scale, 1);
  SendFloats(queue, out, job.clip, 0, 2);
}

// Where a tile lies in an array.
struct Window {
  Tile tile;
  int64_t offset;  // of its first element
  int64_t stride;  // from one row to the next
};

// Strides are gaps between rows: bytes in global memory, whole blocks in the buffer.
template <typename T, bool LOAD>
__aicore__ inline DataCopyExtParams CopyParamsOf(const Window& window) {
  const Tile& tile = window.tile;
  if (tile.rows == 1 || (tile.cols == tile.pitch && tile.cols == window.stride)) {
    return Contiguous<T>(tile.Count());
  }
  const uint32_t globalGap = (window.stride - tile.cols) * sizeof(T);
  const uint32_t localGap = (tile.pitch - tile.cols) * sizeof(T) / BLOCK_BYTES;
  return DataCopyExtParams{static_cast<uint16_t>(tile.rows),
                           static_cast<uint32_t>(tile.cols * sizeof(T)),
                           LOAD ? globalGap : localGap, LOAD ? localGap : globalGap, 0};
}

template <typename T>
__aicore__ inline void LoadAs(const Floats& dst, const Array& array, const Window& window) {
  GlobalTensor<T> src = GlobalAt<T>(array.address, window.offset);
  if (array.bypassesCache != 0) {
    src.SetL2CacheHint(CacheMode::CACHE_MODE_DISABLE);
  }
  CopyToLocal(dst.ReinterpretCast<T>(), src, CopyParamsOf<T, true>(window));
}

template <typename T>
__aicore__ inline void StoreAs(const Floats& src, const Array& array, const Window& window) {
  DataCopyPad(GlobalAt<T>(array.address, window.offset), src.ReinterpretCast<T>(),
              CopyParamsOf<T, false>(window));
}

__aicore__ inline bool IsFloat(const Array& array) { return array.dtype == Dtype::FLOAT32; }

// Starts to load a tile, in the array's own dtype.
__aicore__ inline void FetchTile(InQueue& queue, const Array& array, const Window& window) {
  const Floats stored = queue.AllocTensor<float>();
  if (IsFloat(array)) {
    LoadAs<float>(stored, array, window);
  } else {
    LoadAs<half>(stored, array, window);
  }
  queue.EnQue(stored);
}

// Gives a loaded tile as floats: in `room` if it needs a cast, else where it is.
__aicore__ inline Floats AsFloats(const Floats& room, const Floats& stored, const Array& array,
                                  int32_t count) {
  if (IsFloat(array)) {
    return stored;
  }
  if (array.dtype == Dtype::FLOAT16) {
    ordered::Cast(room, stored.ReinterpretCast<half>(), RoundMode::CAST_NONE, count);
  } else {
    ordered::Cast(room, stored.ReinterpretCast<bfloat16_t>(), RoundMode::CAST_NONE, count);
  }
  return room;
}

// Puts a loaded tile in `dst` as floats.
__aicore__ inline void ToFloats(const Floats& dst, const Floats& stored, const Array& array,
                                int32_t count) {
  if (IsFloat(array)) {
    ordered::Muls(dst, stored, 1.0F, count);
  } else {
    AsFloats(dst, stored, array, count);
  }
}

// Stores tiles of weights or of momentum, rounded to their dtype.
class TileWriter {
 public:
  __aicore__ inline TileWriter(uint8_t buffers, int32_t floats) {
    InitQueue(queue_, buffers, floats);
  }

  // The buffer from which the next tile will leave. Until then it is free for any use.
  __aicore__ inline Floats Alloc() { return queue_.AllocTensor<float>(); }

  // Stores a tile, and frees `out`. Float32 values must be in `out` already. Others come from
  // `values`, which is rounded in place if it is rounded at random.
  __aicore__ inline void Send(const Floats& out, const Floats& values, const Array& array,
                              const Window& window, const Floats& work) {
    const int32_t count = window.tile.Count();
    if (array.roundsRandomly != 0) {
      const uint64_t key = Subkey(array.noiseKey, window.offset);
      RoundRandomly(values, array.dtype, noise_, key, out, work, count);
    }
    if (array.dtype == Dtype::FLOAT16) {
      ordered::Cast(out.ReinterpretCast<half>(), values, RoundMode::CAST_RINT, count);
    } else if (array.dtype == Dtype::BFLOAT16) {
      ordered::Cast(out.ReinterpretCast<bfloat16_t>(), values, RoundMode::CAST_RINT, count);
    }
    queue_.EnQue(out);
    Floats ready = queue_.DeQue<float>();
    if (IsFloat(array)) {
      StoreAs<float>(ready, array, window);
    } else {
      StoreAs<half>(ready, array, window);
    }
    queue_.FreeTensor(ready);
  }

  // As Send, with float32 values too in `values`.
  __aicore__ inline void Store(const Floats& out, const Floats& values, const Array& array,
                               const Window& window, const Floats& work) {
    if (IsFloat(array)) {
      ordered::Muls(out, values, 1.0F, window.tile.Count());
    }
    Send(out, values, array, window, work);
  }

  // Frees `out` and stores nothing. A queue expects its buffers back from the pipe that stores.
  __aicore__ inline void Discard(const Floats& out) {
    queue_.EnQue(out);
    Floats ready = queue_.DeQue<float>();
    queue_.FreeTensor(ready);
  }

 private:
  OutQueue queue_;
  Noise noise_;
};

// Reads the table's records. It copies them, because the scalar unit's own cache may still hold
// what an earlier step had at the same address.
class RecordReader {
 public:
  __aicore__ inline RecordReader() { GetTPipePtr()->InitBuffer(queue_, 1, sizeof(Job)); }

  template <typename Record>
  __aicore__ inline Record Read(uint64_t address) {
    static_assert(sizeof(Record) <= sizeof(Job) && sizeof(Record) % sizeof(int64_t) == 0);
    constexpr int32_t WORDS = sizeof(Record) / sizeof(int64_t);
    typedef int64_t __attribute__((may_alias, aligned(4))) Word;
    Fetch(queue_, GlobalAt<int64_t>(address, 0), Contiguous<int64_t>(WORDS));
    LocalTensor<int64_t> words = queue_.DeQue<int64_t>();
    Sync<HardEvent::MTE2_S>();
    Record record;
    for (int32_t i = 0; i < WORDS; ++i) {
      reinterpret_cast<Word*>(&record)[i] = words.GetValue(i);
    }
    Sync<HardEvent::S_MTE2>();
    queue_.FreeTensor(words);
    return record;
  }

 private:
  InQueue queue_;
};

}  // namespace came

#endif  // CAME_STEP_MEMORY_H
