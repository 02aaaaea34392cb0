// Copies between global memory and the unified buffer. Part of kernel_operator.h.
#pragma once

namespace AscendC {
inline namespace EMU_CHIP_NAMESPACE {

struct DataCopyExtParams {
  using Stride = std::conditional_t<EMU_ARCHITECTURE == 3510, int64_t, uint32_t>;
  DataCopyExtParams() = default;
  DataCopyExtParams(uint16_t count, uint32_t length, Stride srcGap, Stride dstGap,
                    uint32_t reserved)
      : blockCount(count), blockLen(length), srcStride(srcGap), dstStride(dstGap), rsv(reserved) {}
  uint16_t blockCount = 1;
  uint32_t blockLen = 0;
  Stride srcStride = 0;
  Stride dstStride = 0;
  uint32_t rsv = 0;
};

template <typename T>
struct DataCopyPadExtParams {
  DataCopyPadExtParams() = default;
  DataCopyPadExtParams(bool fills, uint8_t left, uint8_t right, T value)
      : isPad(fills), leftPadding(left), rightPadding(right), paddingValue(value) {}
  bool isPad = false;
  uint8_t leftPadding = 0;
  uint8_t rightPadding = 0;
  T paddingValue{};
};

template <typename T>
void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const DataCopyExtParams& p,
                 const DataCopyPadExtParams<T>& pad, EMU_SITE) {
  emu::Load({"DataCopyPad", site}, dst.view, src.view,
            {p.blockCount, p.blockLen, p.srcStride, p.dstStride, p.rsv, sizeof(T)},
            {pad.leftPadding, pad.rightPadding, pad.isPad ? &pad.paddingValue : nullptr});
}

template <typename T>
void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const DataCopyExtParams& p,
                 EMU_SITE) {
  emu::Store({"DataCopyPad", site}, dst.view, src.view,
             {p.blockCount, p.blockLen, p.dstStride, p.srcStride, p.rsv, sizeof(T)});
}

// As on the device, DataCopy silently leaves out what does not fill a 32-byte block.
template <typename T>
emu::CopyShape WholeBlocks(uint32_t count) {
  return {1, static_cast<uint32_t>(count * sizeof(T) / 32 * 32), 0, 0, 0, sizeof(T)};
}

template <typename T>
void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, uint32_t count, EMU_SITE) {
  emu::Load({"DataCopy", site}, dst.view, src.view, WholeBlocks<T>(count), {});
}

template <typename T>
void DataCopy(const GlobalTensor<T>& dst, const LocalTensor<T>& src, uint32_t count, EMU_SITE) {
  emu::Store({"DataCopy", site}, dst.view, src.view, WholeBlocks<T>(count));
}

}  // namespace EMU_CHIP_NAMESPACE
}  // namespace AscendC
