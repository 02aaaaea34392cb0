// The usual first Ascend C kernel: z = x + y in float16. To run it without a device:
//
//   basalt-npu emulate examples/add_kernel.cpp x.npy y.npy out:z.npy:float16:16384 16384 --cores 8
#include "kernel_operator.h"

constexpr int32_t BUFFER_NUM = 2;
constexpr uint32_t TILE_LENGTH = 128;

class KernelAdd {
 public:
  __aicore__ inline KernelAdd() {}

  __aicore__ inline void Init(GM_ADDR x, GM_ADDR y, GM_ADDR z, uint32_t totalLength) {
    ASSERT(totalLength % (AscendC::GetBlockNum() * TILE_LENGTH) == 0);
    blockLength = totalLength / AscendC::GetBlockNum();
    const uint32_t start = blockLength * AscendC::GetBlockIdx();
    xGm.SetGlobalBuffer((__gm__ half*)x + start, blockLength);
    yGm.SetGlobalBuffer((__gm__ half*)y + start, blockLength);
    zGm.SetGlobalBuffer((__gm__ half*)z + start, blockLength);
    pipe.InitBuffer(xQueue, BUFFER_NUM, TILE_LENGTH * sizeof(half));
    pipe.InitBuffer(yQueue, BUFFER_NUM, TILE_LENGTH * sizeof(half));
    pipe.InitBuffer(zQueue, BUFFER_NUM, TILE_LENGTH * sizeof(half));
  }

  __aicore__ inline void Process() {
    for (uint32_t offset = 0; offset < blockLength; offset += TILE_LENGTH) {
      CopyIn(offset);
      Compute();
      CopyOut(offset);
    }
  }

 private:
  __aicore__ inline void CopyIn(uint32_t offset) {
    AscendC::LocalTensor<half> x = xQueue.AllocTensor<half>();
    AscendC::LocalTensor<half> y = yQueue.AllocTensor<half>();
    AscendC::DataCopy(x, xGm[offset], TILE_LENGTH);
    AscendC::DataCopy(y, yGm[offset], TILE_LENGTH);
    xQueue.EnQue(x);
    yQueue.EnQue(y);
  }

  __aicore__ inline void Compute() {
    AscendC::LocalTensor<half> x = xQueue.DeQue<half>();
    AscendC::LocalTensor<half> y = yQueue.DeQue<half>();
    AscendC::LocalTensor<half> z = zQueue.AllocTensor<half>();
    AscendC::Add(z, x, y, TILE_LENGTH);
    zQueue.EnQue<half>(z);
    xQueue.FreeTensor(x);
    yQueue.FreeTensor(y);
  }

  __aicore__ inline void CopyOut(uint32_t offset) {
    AscendC::LocalTensor<half> z = zQueue.DeQue<half>();
    AscendC::DataCopy(zGm[offset], z, TILE_LENGTH);
    zQueue.FreeTensor(z);
  }

  AscendC::TPipe pipe;
  AscendC::TQue<AscendC::QuePosition::VECIN, BUFFER_NUM> xQueue, yQueue;
  AscendC::TQue<AscendC::QuePosition::VECOUT, BUFFER_NUM> zQueue;
  AscendC::GlobalTensor<half> xGm, yGm, zGm;
  uint32_t blockLength;
};

extern "C" __global__ __aicore__ void add_kernel(GM_ADDR x, GM_ADDR y, GM_ADDR z,
                                                 uint32_t totalLength) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  KernelAdd op;
  op.Init(x, y, z, totalLength);
  op.Process();
}

// Only CANN's compiler knows this syntax.
#ifndef ASCENDC_CPU_DEBUG
void launch_add_kernel(uint32_t blocks, void* stream, uint8_t* x, uint8_t* y, uint8_t* z,
                       uint32_t totalLength) {
  add_kernel<<<blocks, nullptr, stream>>>(x, y, z, totalLength);
}
#endif
