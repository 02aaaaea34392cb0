// A small correct kernel, with a flaw that is chosen by name. There is one for each check.
#include <string_view>

#include "kernel_operator.h"

using namespace AscendC;

namespace {

std::string_view flaw;
float stray;

// Most flaws are on the second core only, so that a report has a core to get right.
bool Has(const char* name) { return flaw == name && GetBlockIdx() == 1; }

template <HardEvent EVENT>
void Sync() {
  SetFlag<EVENT>(0);
  WaitFlag<EVENT>(0);
}

template <typename T>
GlobalTensor<T> Global(T* address) {
  GlobalTensor<T> tensor;
  tensor.SetGlobalBuffer(address);
  return tensor;
}

constexpr int32_t COUNT = 13;  // For each core. It leaves three floats of padding in a block.
constexpr uint32_t BYTES = COUNT * sizeof(float);
constexpr DataCopyPadExtParams<float> NO_PAD;

// y = x * x[0] + x
struct Kernel {
  Kernel(float* input, float* output)
      : x(Global(Has("null-input") ? nullptr : input)[GetBlockIdx() * COUNT]),
        y(Global(output)[GetBlockIdx() * COUNT]) {
    pipe.InitBuffer(in, 1, BYTES);
    if (!Has("no-init")) pipe.InitBuffer(out, 2, BYTES);
    pipe.InitBuffer(scratch, Has("too-large") ? 4096 : BYTES);
    if (Has("too-many")) pipe.InitBuffer(in, 26, 32);
    TBuf<TPosition::VECCALC> more;
    for (int i = 0; Has("too-much-scratch") && i < 61; ++i) pipe.InitBuffer(more, 32);
    if (Has("nine-in-use") || Has("nine-in-turn")) pipe.InitBuffer(in, 9, BYTES);
    for (int i = 0; Has("nine-in-turn") && i < 9; ++i) {
      LocalTensor<float> local = in.AllocTensor<float>();
      in.FreeTensor(local);
    }
    for (int i = 0; Has("nine-in-use") && i < 9; ++i) in.AllocTensor<float>();
    if (Has("use-after-reset")) pipe.Reset();
    if (Has("second-pipe")) TPipe second;
  }

  void CopyIn() {
    LocalTensor<float> local = in.AllocTensor<float>();
    DataCopyExtParams params{1, BYTES, 0, 0, 0};
    if (Has("block-count")) params.blockCount = 4096;
    if (Has("block-length")) params.blockLen = 1 << 21;
    if (Has("half-an-element")) params.blockLen -= 2;
#if __NPU_ARCH__ == 3510
    if (Has("global-stride")) params.srcStride = int64_t{1} << 40;
#endif
    if (Has("local-stride")) params.dstStride = 65536;
    if (Has("reserved")) params.rsv = 1;
    if (Has("stride-in-bytes")) params = {2, 4, 0, 32, 0};
    if (Has("short-load")) params.blockLen -= 4;
    const GlobalTensor<float> source = Has("load-output") ? y : x[Has("past-the-end") ? 1 : 0];
    if (Has("load-last-output")) y.GetValue(COUNT - 1);
    DataCopyPad(local[Has("misaligned-copy") ? 1 : 0], source, params, NO_PAD);
    if (Has("wide-padding")) DataCopyPad(local, x, params, {true, 0, 9, 0.0F});
    if (Has("wide-left-padding")) DataCopyPad(local, x, params, {true, 9, 0, 0.0F});
    if (Has("stray-address")) DataCopyPad(local, Global(&stray), params, NO_PAD);
    if (Has("load-into-scratch")) DataCopyPad(scratch.Get<float>(), x, params, NO_PAD);
    if (Has("two-loads-with-barrier")) PipeBarrier<PIPE_MTE2>();
    if (Has("two-loads") || Has("two-loads-with-barrier")) DataCopyPad(local, x, params, NO_PAD);
    if (Has("no-enque")) Muls(local, local, 1.0F, COUNT);
    if (Has("no-buffer-left")) in.AllocTensor<float>();
    in.EnQue(local);
    if (Has("no-deque")) Muls(local, local, 1.0F, COUNT);
  }

  void Compute() {
    LocalTensor<float> local = in.DeQue<float>();
    if (Has("empty-queue")) in.DeQue<float>();
    const LocalTensor<float> temp = scratch.Get<float>();
    Muls(temp, local, 1.0F, Has("past-the-buffer") ? 17 : Has("zero-count") ? 0 : COUNT);
    if (!Has("no-v-s")) Sync<HardEvent::V_S>();
    const float first = temp.GetValue(Has("unwritten-scalar") ? COUNT : 0);
    if (Has("table-lookup")) ASSERT(local.GetValue(0) == 2 && x.GetValue(0) == 2 && first == 0);
    if (!Has("no-s-v")) Sync<HardEvent::S_V>();
    Muls(temp, local[Has("misaligned-vector") ? 1 : 0], first, COUNT);
    if (!Has("no-barrier")) PipeBarrier<PIPE_V>();
    if (Has("overlap")) Cast(temp, temp.ReinterpretCast<half>(), RoundMode::CAST_NONE, 8);
    if (Has("cast-mode")) Cast(temp, local.ReinterpretCast<half>(), RoundMode::CAST_RINT, 1);
    const LocalTensor<bfloat16_t> narrow = temp.ReinterpretCast<bfloat16_t>();
    if (Has("narrowing-mode")) Cast(narrow, local, RoundMode::CAST_NONE, 1);
    if (Has("no-buffer")) Muls(LocalTensor<float>(), local, 1.0F, COUNT);
    if (Has("ctrl-without-barrier")) SetCtrlSpr<48, 48>(1);
    if (Has("reset-without-barrier")) pipe.Reset();
    if (Has("reset-in-use")) PipeBarrier<PIPE_ALL>(), pipe.Reset();
    StridedCalls();
    if (Has("early-free")) in.FreeTensor(local);

    LocalTensor<float> result = out.AllocTensor<float>();
    Add(result, temp, local, Has("short-result") ? 12 : COUNT);
    if (Has("wrong-queue")) out.FreeTensor(local);
    if (!Has("leak")) in.FreeTensor(local);
    if (Has("double-free")) in.FreeTensor(local);
    if (Has("store-without-queue")) DataCopyPad(y, result, {1, BYTES, 0, 0, 0});
    out.EnQue(result);
    if (Has("too-deep")) out.EnQue(out.AllocTensor<float>());
  }

  // On 4 rows of 16 floats. Nothing uses the results.
  void StridedCalls() {
    TBuf<TPosition::VECCALC> buffer;
    pipe.InitBuffer(buffer, 512);
    const LocalTensor<float> a = buffer.Get<float>();
    const LocalTensor<float> b = a[64];
    const LocalTensor<int32_t> integers = a.ReinterpretCast<int32_t>();
    const BinaryRepeatParams rows{1, 1, 1, 2, 2, 2};
    if (Has("wide-mask")) Add(a, b, b, 65, 1, rows);
    if (Has("no-repeat")) Add(a, b, b, 16, 0, rows);
    if (Has("many-repeats")) WholeReduceSum(a, b, 16, 256, 1, 1, 0);
    if (Has("negative-stride")) WholeReduceSum(a, b, 16, 2, 1, 1, -2);
    if (Has("wide-block-stride")) WholeReduceSum(a, b, 16, 1, 1, 65536, 0);
    if (Has("one-row-too-many")) Add(a, b, b, 16, 5, rows);
    if (Has("blocks-on-one-place")) Brcb(a, b, 1, {0, 8});
    if (Has("broadcast-in-place")) Brcb(a, a, 1, {1, 8});
    if (Has("misaligned-sums")) BlockReduceSum(a[1], b, 1, 16, 1, 1, 8);
    if (Has("shifted-rows")) Add(a, a[8], b, 16, 4, rows);
    if (Has("chained-rows")) Add(a[16], a, b, 16, 3, rows);
    if (Has("accumulate-first")) Add(a, a, b, 16, 4, {1, 1, 1, 0, 0, 2});
    if (Has("accumulate")) Add(a, b, a, 16, 4, {1, 1, 1, 0, 2, 0});
    if (Has("fold-rows")) Add(a, a, a[8], 8, 4, rows);
    if (Has("long-shift")) ShiftLeft(integers, integers, 33, 8);
    if (Has("index-overflow")) CreateVecIndex(integers, INT32_MAX, 2);
    if (Has("overwrite-source") || Has("interleaved-rows")) Add(b, a, a, 8, 4, rows);
    if (Has("index-over-source")) Add(b, a, a, 8);
    if (Has("index-over-source")) PipeBarrier<PIPE_V>();
    if (Has("index-over-source")) CreateVecIndex(integers, 0, 8);
    if (Has("overwrite-source")) Duplicate(a[48], 0.0F, 8);
    if (Has("interleaved-rows")) Add(b[8], a, a, 8, 4, rows);
    if (Has("unwritten-sum")) {
      Duplicate(b, 1.0F, 15);
      WholeReduceSum(a, b, 16, 1, 1, 1, 8);
      Sync<HardEvent::V_S>();
      a.GetValue(0);
    }
  }

  void CopyOut() {
    LocalTensor<float> result = out.DeQue<float>();
    const DataCopyExtParams params{1, Has("short-store") ? BYTES - 4 : BYTES, 0, 0, 0};
    const GlobalTensor<float> target = Has("store-to-input") ? x : y[Has("shared-bytes") ? -1 : 0];
    if (Has("unpadded-store")) DataCopy(target, result, COUNT);
    if (!Has("unpadded-store")) DataCopyPad(target, result, params);
    if (Has("two-stores")) DataCopyPad(y, result, params);
    out.FreeTensor(result);

    if (Has("read-back-with-flag")) Sync<HardEvent::MTE3_MTE2>();
    if (Has("stale-scalar")) PipeBarrier<PIPE_ALL>();
    if (Has("stale-scalar")) y.GetValue(0);
    if (Has("scalar-past-the-end")) x.GetValue(COUNT);
    if (Has("read-back") || Has("read-back-with-flag") || Has("read-neighbour")) {
      LocalTensor<float> local = in.AllocTensor<float>();
      DataCopyPad(local, y[Has("read-neighbour") ? -COUNT : 0], params, NO_PAD);
      in.FreeTensor(local);
    }
    if (Has("lonely-set") || Has("double-set")) SetFlag<HardEvent::V_S>(1);
    if (Has("double-set")) SetFlag<HardEvent::V_S>(1);
    if (Has("lonely-wait")) WaitFlag<HardEvent::V_S>(1);
    if (Has("reserved-id")) SetFlag<HardEvent::V_S>(6);
    PipeBarrier<PIPE_ALL>();
    if (Has("other-ctrl-bit")) set_ctrl(get_ctrl() | 1);
    if (Has("ctrl-left-set")) SetCtrlSpr<48, 48>(1);
  }

  GlobalTensor<float> x;
  GlobalTensor<float> y;
  TPipe pipe;
  TQue<TPosition::VECIN, 1> in;
  TQue<TPosition::VECOUT, 1> out;
  TBuf<TPosition::VECCALC> scratch;
};

}  // namespace

__global__ __vector__ void broken(const char* name, float* x, float* y) {
  flaw = name;
  Kernel kernel(x, y);
  kernel.CopyIn();
  kernel.Compute();
  kernel.CopyOut();
}
