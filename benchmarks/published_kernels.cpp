// Kernels that do the same work as those whose device times the vendor has published. They are only
// ever timed, without data.
#include "kernel_operator.h"

using namespace AscendC;

template <typename T>
__aicore__ GlobalTensor<T> Global(GM_ADDR address, bool bypassesL2 = false) {
  GlobalTensor<T> tensor;
  tensor.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(address));
  if (bypassesL2) {
    tensor.SetL2CacheHint(CacheMode::CACHE_MODE_DISABLE);
  }
  return tensor;
}

// Calls step(offset, length) for each tile of this core's share of the elements.
template <typename Step>
__aicore__ void ForEachTile(int64_t elements, int64_t tile, Step step) {
  const int64_t tiles = (elements + tile - 1) / tile;
  for (int64_t i = tiles * GetBlockIdx() / GetBlockNum();
       i < tiles * (GetBlockIdx() + 1) / GetBlockNum(); ++i) {
    step(i * tile, static_cast<int32_t>(i + 1 < tiles ? tile : elements - i * tile));
  }
}

template <typename T, typename Queue>
__aicore__ LocalTensor<T> Load(Queue& queue, const GlobalTensor<T>& src, int32_t count) {
  const LocalTensor<T> local = queue.template AllocTensor<T>();
  DataCopy(local, src, count);
  queue.EnQue(local);
  return queue.template DeQue<T>();
}

template <typename T, typename Queue>
__aicore__ void Store(Queue& queue, const GlobalTensor<T>& dst, LocalTensor<T> local,
                      int32_t count) {
  queue.EnQue(local);
  local = queue.template DeQue<T>();
  DataCopy(dst, local, count);
  queue.FreeTensor(local);
}

template <HardEvent EVENT>
__aicore__ void Sync() {
  SetFlag<EVENT>(EVENT_ID0);
  WaitFlag<EVENT>(EVENT_ID0);
}

// z = x + y on halves. `gap` bytes between the buffers of x and y move them to other banks.
__global__ __vector__ void add(GM_ADDR x, GM_ADDR y, GM_ADDR z, int64_t elements, int32_t tile,
                               uint8_t buffers, bool bypassesL2, uint32_t gap, bool scalar) {
  TPipe pipe;
  TQue<TPosition::VECIN, 1> xQueue, yQueue;
  TQue<TPosition::VECOUT, 1> zQueue;
  TBuf<TPosition::VECCALC> unused;
  pipe.InitBuffer(xQueue, buffers, tile * sizeof(half));
  pipe.InitBuffer(unused, gap);
  pipe.InitBuffer(yQueue, buffers, tile * sizeof(half));
  pipe.InitBuffer(zQueue, buffers, tile * sizeof(half));
  ForEachTile(elements, tile, [&](int64_t offset, int32_t count) {
    LocalTensor<half> a = Load(xQueue, Global<half>(x, bypassesL2)[offset], count);
    LocalTensor<half> b = Load(yQueue, Global<half>(y, bypassesL2)[offset], count);
    const LocalTensor<half> sum = zQueue.AllocTensor<half>();
    if (scalar) {
      Sync<HardEvent::V_S>();
      for (int32_t i = 0; i < count; ++i) {
        sum.SetValue(i, static_cast<float>(a.GetValue(i)) + static_cast<float>(b.GetValue(i)));
      }
      Sync<HardEvent::S_V>();
    } else {
      Add(sum, a, b, count);
    }
    xQueue.FreeTensor(a);
    yQueue.FreeTensor(b);
    Store(zQueue, Global<half>(z)[offset], sum, count);
  });
}

// Loads a matrix of halves `passes` times, one of `slices` groups of columns after the other. As in
// the published kernel, nothing reads the buffer, and one load does not wait for the one before.
__global__ __vector__ void load(GM_ADDR x, int32_t rows, int32_t cols, uint16_t tileRows,
                                int32_t tileCols, int32_t slices, int32_t passes) {
  TPipe pipe;
  TQue<TPosition::VECIN, 1> queue;
  pipe.InitBuffer(queue, 1, tileRows * tileCols * sizeof(half));
  LocalTensor<half> local = queue.AllocTensor<half>();
  const int32_t sliceCols = cols / slices;
  for (int32_t sweep = 0; sweep < slices * passes; ++sweep) {
    const GlobalTensor<half> slice = Global<half>(x)[sweep / passes * sliceCols];
    ForEachTile(rows, tileRows, [&](int64_t row, int32_t) {
      for (int32_t col = 0; col < sliceCols; col += tileCols) {
        const uint32_t bytes = 2 * (sliceCols - col < tileCols ? sliceCols - col : tileCols);
        DataCopyPad(local, slice[row * cols + col], {tileRows, bytes, 2 * cols - bytes, 0, 0}, {});
      }
    });
  }
  queue.FreeTensor(local);
}

// GELU's tanh form on floats, as x / (1 + exp(-2u)), in eight vector calls.
__global__ __vector__ void gelu(GM_ADDR x, GM_ADDR y, int64_t elements, int32_t tile) {
  TPipe pipe;
  TQue<TPosition::VECIN, 1> xQueue;
  TQue<TPosition::VECOUT, 1> yQueue;
  pipe.InitBuffer(xQueue, 2, tile * sizeof(float));
  pipe.InitBuffer(yQueue, 2, tile * sizeof(float));
  ForEachTile(elements, tile, [&](int64_t offset, int32_t count) {
    LocalTensor<float> in = Load(xQueue, Global<float>(x)[offset], count);
    const LocalTensor<float> out = yQueue.AllocTensor<float>();
    Mul(out, in, in, count);
    Muls(out, out, 0.044715F, count);
    Adds(out, out, 1.0F, count);
    Mul(out, out, in, count);
    Muls(out, out, -1.595769F, count);
    Exp(out, out, count);
    Adds(out, out, 1.0F, count);
    Div(out, in, out, count);
    xQueue.FreeTensor(in);
    Store(yQueue, Global<float>(y)[offset], out, count);
  });
}
