// The step's loads and stores. Dtypes are values in the table, so that one binary and one launch
// serve any mixture of them. Buffers are typed as floats, whatever they hold.
#ifndef CAME_STEP_MEMORY_H
#define CAME_STEP_MEMORY_H

#include "came_step_tile.h"

namespace came {

template <typename T>
__aicore__ inline GlobalTensor<T> GlobalAt(uint64_t address, int64_t index) {
  return Global<T>(reinterpret_cast<GM_ADDR>(address))[index];
}

__aicore__ inline void LoadFloats(const Floats& dst, uint64_t address, int64_t index,
                                  int32_t count) {
  CopyToLocal(dst, GlobalAt<float>(address, index), Contiguous<float>(count));
}

__aicore__ inline void StoreFloats(const Floats& src, uint64_t address, int64_t index,
                                   int32_t count) {
  DataCopyPad(GlobalAt<float>(address, index), src, Contiguous<float>(count));
}

// Passes a tensor from the pipe that has written it to the one that reads it.
template <typename Queue>
__aicore__ inline Floats HandOver(Queue& queue, const Floats& tensor) {
  queue.EnQue(tensor);
  return queue.template DeQue<float>();
}

// Loads `count` floats into a tensor that the caller must free.
__aicore__ inline Floats TakeFloats(InQueue& queue, uint64_t address, int64_t index,
                                    int32_t count) {
  const Floats values = queue.AllocTensor<float>();
  LoadFloats(values, address, index, count);
  return HandOver(queue, values);
}

// Stores and frees a tensor of the queue.
__aicore__ inline void SendFloats(OutQueue& queue, const Floats& tensor, uint64_t address,
                                  int64_t index, int32_t count) {
  Floats ready = HandOver(queue, tensor);
  StoreFloats(ready, address, index, count);
  queue.FreeTensor(ready);
}

// Stores a copy of any tensor.
__aicore__ inline void SendCopy(OutQueue& queue, const Floats& values, uint64_t address,
                                int64_t index, int32_t count) {
  const Floats copy = queue.AllocTensor<float>();
  ordered::Muls(copy, values, 1.0F, count);
  SendFloats(queue, copy, address, index, count);
}

// Frees a tensor and stores nothing. A queue expects its buffers back from the pipe that stores.
__aicore__ inline void Discard(OutQueue& queue, const Floats& tensor) {
  Floats ready = HandOver(queue, tensor);
  queue.FreeTensor(ready);
}

__aicore__ inline Floats AllocZeros(OutQueue& queue, int32_t count) {
  const Floats zeros = queue.AllocTensor<float>();
  ordered::Duplicate(zeros, 0.0F, count);
  return zeros;
}

// Words of the table that stay in the buffer for a whole work item. There may be none.
class Constants {
 public:
  __aicore__ inline Constants(uint64_t address, int32_t count) : count_(count) {
    if (count_ != 0) {
      InitQueue(queue_, 1, count);
      words_ = TakeFloats(queue_, address, 0, count);
    }
  }

  __aicore__ inline ~Constants() {
    if (count_ != 0) {
      queue_.FreeTensor(words_);
    }
  }

  template <typename T>
  __aicore__ inline LocalTensor<T> From(int32_t word) const {
    return words_[word].ReinterpretCast<T>();
  }

 private:
  const int32_t count_;
  InQueue queue_;
  Floats words_;
};

// Where a tile lies in an array.
struct Window {
  Tile tile;
  int64_t offset;  // of its first element
  int64_t stride;  // from one row to the next
};

__aicore__ inline bool IsFloat(const Array& array) { return array.dtype == Dtype::FLOAT32; }
__aicore__ inline bool HasCodes(const Array& array) { return array.dtype == Dtype::INT8; }

__aicore__ inline int32_t ElementBytes(const Array& array) {
  return IsFloat(array) ? 4 : HasCodes(array) ? 1 : 2;
}

// Where the scales of a tile of int8 codes lie in their array.
__aicore__ inline Window ScalesOf(const Window& codes) {
  const int64_t stride = CeilDiv(codes.stride, SCALE_COLS);
  const int32_t runs = CeilDiv(codes.tile.cols, SCALE_COLS);
  const Tile tile{codes.tile.rows, runs, runs == stride ? runs : RoundUp(runs, BLOCK_FLOATS)};
  const int64_t row = codes.offset / codes.stride;
  return Window{tile, row * stride + codes.offset % codes.stride / SCALE_COLS, stride};
}

// In a buffer, the scales follow the codes.
__aicore__ inline Floats ScalesIn(const Floats& stored, const Tile& tile) {
  return stored[RoundUp(tile.Count(), BLOCK_BYTES) / sizeof(float)];
}

// Copies go by bytes. Strides are gaps between rows: bytes in global memory, blocks in the buffer.
template <bool LOAD>
__aicore__ inline void CopyWindow(const Floats& local, uint64_t address, int32_t elementBytes,
                                  const Window& window, bool bypassesCache) {
  const Tile& tile = window.tile;
  DataCopyExtParams params = Contiguous<int8_t>(tile.Count() * elementBytes);
  if (tile.rows > 1 && (tile.cols != tile.pitch || tile.cols != window.stride)) {
    const uint32_t globalGap = (window.stride - tile.cols) * elementBytes;
    const uint32_t localGap = (tile.pitch - tile.cols) * elementBytes / BLOCK_BYTES;
    params = DataCopyExtParams{static_cast<uint16_t>(tile.rows),
                               static_cast<uint32_t>(tile.cols * elementBytes),
                               LOAD ? globalGap : localGap, LOAD ? localGap : globalGap, 0};
  }
  GlobalTensor<int8_t> global = GlobalAt<int8_t>(address, window.offset * elementBytes);
  if constexpr (LOAD) {
    if (bypassesCache) {
      global.SetL2CacheHint(CacheMode::CACHE_MODE_DISABLE);
    }
    CopyToLocal(local.ReinterpretCast<int8_t>(), global, params);
  } else {
    DataCopyPad(global, local.ReinterpretCast<int8_t>(), params);
  }
}

template <bool LOAD>
__aicore__ inline void CopyTile(const Floats& stored, const Array& array, const Window& window) {
  CopyWindow<LOAD>(stored, array.address, ElementBytes(array), window, array.bypassesCache != 0);
  if (HasCodes(array)) {
    CopyWindow<LOAD>(ScalesIn(stored, window.tile), array.scales, sizeof(float), ScalesOf(window),
                     false);
  }
}

// These move a tile in the array's own dtype.
__aicore__ inline void LoadTile(const Floats& stored, const Array& array, const Window& window) {
  CopyTile<true>(stored, array, window);
}

__aicore__ inline void StoreTile(const Floats& stored, const Array& array, const Window& window) {
  CopyTile<false>(stored, array, window);
}

// Starts to load a tile into a buffer of its own.
__aicore__ inline void FetchTile(InQueue& queue, const Array& array, const Window& window) {
  const Floats stored = queue.AllocTensor<float>();
  LoadTile(stored, array, window);
  queue.EnQue(stored);
}

// Stores and frees a tensor of the queue.
__aicore__ inline void SendTile(OutQueue& queue, const Floats& stored, const Array& array,
                                const Window& window) {
  Floats ready = HandOver(queue, stored);
  StoreTile(ready, array, window);
  queue.FreeTensor(ready);
}

}  // namespace came

#endif  // CAME_STEP_MEMORY_H
