// Kernels for testing the emulator. `broken_kernels FLAW` runs a small correct kernel with that one
// flaw built in; `broken_kernels defaults` prints what the default modes compute.
#include <cstdio>
#include <limits>
#include <string>
#include <vector>

#include "../../simulator/emulator/device/device.h"
#include "kernel_operator.h"

using namespace AscendC;

namespace {

std::string flaw;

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
    if (Has("second-pipe")) TPipe second;
  }

  void CopyIn() {
    LocalTensor<float> local = in.AllocTensor<float>();
    DataCopyExtParams params{1, BYTES, 0, 0, 0};
    if (Has("block-count")) params.blockCount = 4096;
    if (Has("block-length")) params.blockLen = 1 << 21;
    if (Has("half-an-element")) params.blockLen -= 2;
    if (Has("global-stride")) params.srcStride = int64_t{1} << 40;
    if (Has("local-stride")) params.dstStride = 65536;
    if (Has("reserved")) params.rsv = 1;
    if (Has("stride-in-bytes")) params = {2, 4, 0, 32, 0};
    if (Has("short-load")) params.blockLen -= 4;
    const GlobalTensor<float> source = Has("load-output") ? y : x[Has("past-the-end") ? 1 : 0];
    DataCopyPad(local[Has("misaligned-copy") ? 1 : 0], source, params, NO_PAD);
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
    if (!Has("no-s-v")) Sync<HardEvent::S_V>();
    Muls(temp, local[Has("misaligned-vector") ? 1 : 0], first, COUNT);
    if (Has("overlap")) Cast(temp, temp.ReinterpretCast<half>(), RoundMode::CAST_NONE, 8);
    if (Has("cast-mode")) Cast(temp, local.ReinterpretCast<half>(), RoundMode::CAST_RINT, 1);
    if (Has("ctrl-without-barrier")) SetCtrlSpr<48, 48>(1);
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

  void CopyOut() {
    LocalTensor<float> result = out.DeQue<float>();
    const DataCopyExtParams params{1, Has("short-store") ? BYTES - 4 : BYTES, 0, 0, 0};
    const GlobalTensor<float> target = Has("store-to-input") ? x : y[Has("shared-bytes") ? -1 : 0];
    DataCopyPad(target, result, params);
    if (Has("two-stores")) DataCopyPad(y, result, params);
    out.FreeTensor(result);

    if (Has("read-back-with-flag")) Sync<HardEvent::MTE3_MTE2>();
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
    if (Has("ctrl-left-set")) SetCtrlSpr<48, 48>(1);
  }

  GlobalTensor<float> x;
  GlobalTensor<float> y;
  TPipe pipe;
  TQue<TPosition::VECIN, 1> in;
  TQue<TPosition::VECOUT, 1> out;
  TBuf<TPosition::VECCALC> scratch;
};

constexpr SqrtConfig EXACT_SQRT{SqrtAlgo::PRECISION_0ULP_FTZ_FALSE};

void PrintDefaults() {
  TPipe pipe;
  TBuf<TPosition::VECCALC> buffer;
  pipe.InitBuffer(buffer, 96);
  const LocalTensor<float> a = buffer.Get<float>();
  const LocalTensor<float> b = a[8];
  const LocalTensor<float> c = a[16];
  const auto print = [&](const char* name, float x, float y, auto compute) {
    Duplicate(a, x, 1);
    Duplicate(b, y, 1);
    compute();
    Sync<HardEvent::V_S>();
    std::printf("%s %a\n", name, c.GetValue(0));
    Sync<HardEvent::S_V>();
  };
  const auto through = [&](auto narrow) {
    return [=] {
      Cast(narrow, a, RoundMode::CAST_RINT, 1);
      Cast(c, narrow, RoundMode::CAST_NONE, 1);
    };
  };
  using Limits = std::numeric_limits<float>;
  print("half-of-1e6", 1e6F, 0, through(b.ReinterpretCast<half>()));
  print("half-of-nan", Limits::quiet_NaN(), 0, through(b.ReinterpretCast<half>()));
  print("bfloat16-of-minus-inf", -Limits::infinity(), 0, through(b.ReinterpretCast<bfloat16_t>()));
  print("6/3", 6, 3, [&] { Div(c, a, b, 1); });
  print("tiny/subnormal", 1e-30F, 1e-40F, [&] { Div(c, a, b, 1); });
  print("tiny/huge", 1e-30F, 1e10F, [&] { Div(c, a, b, 1); });
  print("root-of-4", 4, 0, [&] { Sqrt(c, a, 1); });
  print("root-of-subnormal", 1e-40F, 0, [&] { Sqrt(c, a, 1); });
  print("exact-root-of-1e38", 1e38F, 0, [&] { Sqrt<float, EXACT_SQRT>(c, a, 1); });
}

}  // namespace

int main(int, char** argv) {
  flaw = argv[1];
  emu::Chip chip = emu::ChipNamed("950");
  chip.ubBytes = 4096;
  emu::Device device(chip);
  if (flaw == "defaults") {
    device.Launch(1, PrintDefaults);
    return 0;
  }
  std::vector<float> x(2 * COUNT, 2.0F);
  std::vector<float> y(2 * COUNT);
  const auto run = [&] {
    Kernel kernel(x.data(), y.data());
    kernel.CopyIn();
    kernel.Compute();
    kernel.CopyOut();
  };
  try {
    device.Add({"x", reinterpret_cast<uintptr_t>(x.data()), 2 * BYTES, emu::Use::INPUT});
    device.Add({"y", reinterpret_cast<uintptr_t>(y.data()), 2 * BYTES, emu::Use::OUTPUT});
    device.Launch(2, run);
    std::puts(y == std::vector<float>(2 * COUNT, 6.0F) ? "right" : "wrong");
  } catch (const emu::Report& report) {
    std::puts(report.what());
  }
}
