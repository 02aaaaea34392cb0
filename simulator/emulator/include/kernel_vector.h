// The vector unit's calls. Part of kernel_operator.h.
//
// Most have two forms: one takes a count of elements, and the other a mask, repeats and strides.
#pragma once

namespace emu {

template <typename T, typename... Choices>
constexpr bool IS_ONE_OF = (std::is_same_v<T, Choices> || ...);

// The model's name for T, which must be one of the types that a call takes.
template <typename T, typename... Supported>
constexpr Type TypeOf() {
  static_assert(IS_ONE_OF<T, Supported...>, "the emulator does not have this call for this dtype");
  return std::is_same_v<T, float>        ? Type::FLOAT
         : std::is_same_v<T, half>       ? Type::HALF
         : std::is_same_v<T, bfloat16_t> ? Type::BFLOAT16
         : std::is_same_v<T, int8_t>     ? Type::INT8
         : std::is_same_v<T, int16_t>    ? Type::INT16
         : std::is_same_v<T, uint16_t>   ? Type::UINT16
         : std::is_same_v<T, int32_t>    ? Type::INT32
         : std::is_same_v<T, uint32_t>   ? Type::UINT32
                                         : Type::INT64;
}

}  // namespace emu

#if __NPU_ARCH__ == 3510 && defined(NO_OVERLAP_IN_MULTI_REPEAT)
#define EMU_MASKED {static_cast<int64_t>(mask), repeats, emu::Extent::MASK_WITHOUT_OVERLAP}
#else
#define EMU_MASKED {static_cast<int64_t>(mask), repeats, emu::Extent::MASK}
#endif

namespace AscendC {
inline namespace EMU_CHIP_NAMESPACE {

struct BinaryRepeatParams {
  BinaryRepeatParams() = default;
  BinaryRepeatParams(uint8_t dstBlock, uint8_t aBlock, uint8_t bBlock, uint8_t dstRepeat,
                     uint8_t aRepeat, uint8_t bRepeat)
      : dstBlkStride(dstBlock),
        src0BlkStride(aBlock),
        src1BlkStride(bBlock),
        dstRepStride(dstRepeat),
        src0RepStride(aRepeat),
        src1RepStride(bRepeat) {}
  uint8_t dstBlkStride = 1, src0BlkStride = 1, src1BlkStride = 1;
  uint8_t dstRepStride = 8, src0RepStride = 8, src1RepStride = 8;
};

struct UnaryRepeatParams {
  UnaryRepeatParams() = default;
  UnaryRepeatParams(uint16_t dstBlock, uint16_t srcBlock, uint8_t dstRepeat, uint8_t srcRepeat)
      : dstBlkStride(dstBlock),
        srcBlkStride(srcBlock),
        dstRepStride(dstRepeat),
        srcRepStride(srcRepeat) {}
  uint16_t dstBlkStride = 1, srcBlkStride = 1;
  uint8_t dstRepStride = 8, srcRepStride = 8;
};

struct BrcbRepeatParams {
  BrcbRepeatParams(uint16_t dstBlock, uint16_t dstRepeat)
      : dstBlkStride(dstBlock), dstRepStride(dstRepeat) {}
  uint16_t dstBlkStride, dstRepStride;
};

// Each macro declares a call from its name, its operation and its dtypes.
#define EMU_BINARY(Name, OP, ...)                                                               \
  template <typename T>                                                                         \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& a, const LocalTensor<T>& b,        \
            const int32_t& count, EMU_SITE) {                                                   \
    emu::Binary({#Name, site}, emu::Op::OP, emu::TypeOf<T, __VA_ARGS__>(), {count}, {dst.view}, \
                {a.view}, {b.view});                                                            \
  }                                                                                             \
  template <typename T>                                                                         \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& a, const LocalTensor<T>& b,        \
            uint64_t mask, uint8_t repeats, const BinaryRepeatParams& p, EMU_SITE) {            \
    emu::Binary({#Name, site}, emu::Op::OP, emu::TypeOf<T, __VA_ARGS__>(), EMU_MASKED,          \
                {dst.view, p.dstBlkStride, p.dstRepStride},                                     \
                {a.view, p.src0BlkStride, p.src0RepStride},                                     \
                {b.view, p.src1BlkStride, p.src1RepStride});                                    \
  }

#define EMU_WITH_SCALAR(Name, OP, ...)                                                            \
  template <typename T>                                                                           \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& a, const T& b, const int32_t& count, \
            EMU_SITE) {                                                                           \
    emu::WithScalar({#Name, site}, emu::Op::OP, emu::TypeOf<T, __VA_ARGS__>(), {count},           \
                    {dst.view}, {a.view}, &b);                                                    \
  }                                                                                               \
  template <typename T>                                                                           \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& a, const T& b, uint64_t mask,        \
            uint8_t repeats, const UnaryRepeatParams& p, EMU_SITE) {                              \
    emu::WithScalar({#Name, site}, emu::Op::OP, emu::TypeOf<T, __VA_ARGS__>(), EMU_MASKED,        \
                    {dst.view, p.dstBlkStride, p.dstRepStride},                                   \
                    {a.view, p.srcBlkStride, p.srcRepStride}, &b);                                \
  }

#define EMU_UNARY(Name, OP, ...)                                                                  \
  template <typename T>                                                                           \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& a, const int32_t& count, EMU_SITE) { \
    emu::Unary({#Name, site}, emu::Op::OP, emu::TypeOf<T, __VA_ARGS__>(), {count}, {dst.view},    \
               {a.view});                                                                         \
  }

EMU_BINARY(Add, ADD, float, half, int32_t)
EMU_BINARY(Sub, SUB, float, half, int32_t)
EMU_BINARY(Mul, MUL, float, half, int32_t)
EMU_BINARY(Max, MAX, float, half, int32_t)
EMU_BINARY(Min, MIN, float, half, int32_t)
EMU_BINARY(Div, DIV, float)
EMU_BINARY(And, AND, int16_t, uint16_t)
EMU_WITH_SCALAR(Adds, ADD, float, half, int32_t)
EMU_WITH_SCALAR(Muls, MUL, float, half, int16_t, int32_t)
EMU_WITH_SCALAR(Maxs, MAX, float, half, int32_t)
EMU_WITH_SCALAR(Mins, MIN, float, half, int32_t)
EMU_WITH_SCALAR(ShiftLeft, SHIFT_LEFT, int32_t, uint32_t)
EMU_WITH_SCALAR(ShiftRight, SHIFT_RIGHT, int32_t, uint32_t)
EMU_UNARY(Abs, ABS, float, half)
EMU_UNARY(Sqrt, SQRT, float)
EMU_UNARY(Exp, EXP, float)

template <typename T>
void Axpy(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& factor,
          const int32_t& count, EMU_SITE) {
  emu::TypeOf<T, float>();
  emu::MultiplyAdd({"Axpy", site}, count, dst.view, src.view, factor);
}

template <typename T>
void MulAddDst(const LocalTensor<T>& dst, const LocalTensor<T>& a, const LocalTensor<T>& b,
               const int32_t& count, EMU_SITE) {
  emu::TypeOf<T, float>();
  emu::MultiplyAdd({"MulAddDst", site}, count, dst.view, a.view, b.view);
}

#if __NPU_ARCH__ == 3510
enum class DivAlgo { INTRINSIC, PRECISION_0ULP_FTZ_FALSE };
enum class SqrtAlgo { INTRINSIC, PRECISION_0ULP_FTZ_FALSE };
struct DivConfig {
  DivAlgo algo;
};
struct SqrtConfig {
  SqrtAlgo algo;
};

template <typename T, const DivConfig& CONFIG>
void Div(const LocalTensor<T>& dst, const LocalTensor<T>& a, const LocalTensor<T>& b,
         const int32_t& count, EMU_SITE) {
  constexpr emu::Op OP = CONFIG.algo == DivAlgo::INTRINSIC ? emu::Op::DIV : emu::Op::EXACT_DIV;
  emu::Binary({"Div", site}, OP, emu::TypeOf<T, float>(), {count}, {dst.view}, {a.view}, {b.view});
}

template <typename T, const SqrtConfig& CONFIG>
void Sqrt(const LocalTensor<T>& dst, const LocalTensor<T>& a, const int32_t& count, EMU_SITE) {
  constexpr emu::Op OP = CONFIG.algo == SqrtAlgo::INTRINSIC ? emu::Op::SQRT : emu::Op::EXACT_SQRT;
  emu::Unary({"Sqrt", site}, OP, emu::TypeOf<T, float>(), {count}, {dst.view}, {a.view});
}
#endif

// In the order of emu::Rounding.
enum class RoundMode { CAST_NONE, CAST_RINT, CAST_TRUNC, CAST_ODD };

template <typename D, typename S>
void CastOperands(emu::Site site, emu::Extent extent, emu::Operand dst, emu::Operand src,
                  RoundMode mode) {
  constexpr bool HAS_INT8 = emu::IS_ONE_OF<int8_t, D, S>;
  static_assert(
      HAS_INT8 ? emu::IS_ONE_OF<half, D, S> : std::is_same_v<D, float> != std::is_same_v<S, float>,
      "the emulator casts only to float and from float, and between int8 and half");
  emu::Convert({"Cast", site}, extent, dst, emu::TypeOf<D, float, half, bfloat16_t, int8_t>(), src,
               emu::TypeOf<S, float, half, bfloat16_t, int8_t, int32_t, int64_t>(),
               static_cast<emu::Rounding>(mode));
}

template <typename D, typename S>
void Cast(const LocalTensor<D>& dst, const LocalTensor<S>& src, const RoundMode& mode,
          uint32_t count, EMU_SITE) {
  CastOperands<D, S>(site, {count}, {dst.view}, {src.view}, mode);
}

template <typename D, typename S>
void Cast(const LocalTensor<D>& dst, const LocalTensor<S>& src, const RoundMode& mode,
          uint64_t mask, uint8_t repeats, const UnaryRepeatParams& p, EMU_SITE) {
  CastOperands<D, S>(site, EMU_MASKED, {dst.view, p.dstBlkStride, p.dstRepStride},
                     {src.view, p.srcBlkStride, p.srcRepStride}, mode);
}

template <typename T>
constexpr emu::Type FILL_TYPE = emu::TypeOf<T, float, half, bfloat16_t, int32_t, uint32_t>();

template <typename T>
void Duplicate(const LocalTensor<T>& dst, const T& value, const int32_t& count, EMU_SITE) {
  emu::Fill({"Duplicate", site}, FILL_TYPE<T>, {count}, {dst.view}, &value);
}

template <typename T>
void Duplicate(const LocalTensor<T>& dst, const T& value, uint64_t mask, uint8_t repeats,
               uint16_t blockStride, uint8_t repeatStride, EMU_SITE) {
  emu::Fill({"Duplicate", site}, FILL_TYPE<T>, EMU_MASKED, {dst.view, blockStride, repeatStride},
            &value);
}

template <typename T>
void CreateVecIndex(LocalTensor<T> dst, const T& first, uint32_t count, EMU_SITE) {
  emu::TypeOf<T, int32_t>();
  emu::FillWithIndices({"CreateVecIndex", site}, dst.view, first, count);
}

template <typename T>
void Brcb(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint8_t repeats,
          const BrcbRepeatParams& p, EMU_SITE) {
  emu::BroadcastToBlocks({"Brcb", site}, FILL_TYPE<T>, repeats,
                         {dst.view, p.dstBlkStride, p.dstRepStride}, src.view);
}

template <typename T>
void BlockReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t repeats,
                    int32_t mask, int32_t dstRepStride, int32_t srcBlkStride, int32_t srcRepStride,
                    EMU_SITE) {
  emu::TypeOf<T, float>();
  emu::ReduceGroups({"BlockReduceSum", site}, emu::Op::ADD, 8, EMU_MASKED,
                    {dst.view, 1, dstRepStride}, {src.view, srcBlkStride, srcRepStride});
}

// The mask and the repeats are the other way round here, as they are in the vendor's header.
template <typename T>
void WholeReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t mask,
                    int32_t repeats, int32_t dstRepStride, int32_t srcBlkStride,
                    int32_t srcRepStride, EMU_SITE) {
  emu::TypeOf<T, float>();
  emu::ReduceGroups({"WholeReduceSum", site}, emu::Op::ADD, 64, EMU_MASKED,
                    {dst.view, 1, dstRepStride}, {src.view, srcBlkStride, srcRepStride});
}

template <typename T>
void BlockReduceMax(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t repeats,
                    int32_t mask, int32_t dstRepStride, int32_t srcBlkStride, int32_t srcRepStride,
                    EMU_SITE) {
  emu::TypeOf<T, float>();
  emu::ReduceGroups({"BlockReduceMax", site}, emu::Op::MAX, 8, EMU_MASKED,
                    {dst.view, 1, dstRepStride}, {src.view, srcBlkStride, srcRepStride});
}

// The orders that also give the index of the largest are not modelled.
enum class ReduceOrder { ORDER_ONLY_VALUE };

template <typename T>
void WholeReduceMax(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t mask,
                    int32_t repeats, int32_t dstRepStride, int32_t srcBlkStride,
                    int32_t srcRepStride, ReduceOrder, EMU_SITE) {
  emu::TypeOf<T, float>();
  emu::ReduceGroups({"WholeReduceMax", site}, emu::Op::MAX, 64, EMU_MASKED,
                    {dst.view, 1, dstRepStride}, {src.view, srcBlkStride, srcRepStride});
}

template <typename T>
void Gather(const LocalTensor<T>& dst, const LocalTensor<T>& src,
            const LocalTensor<uint32_t>& offsets, uint32_t baseOffset, uint32_t count, EMU_SITE) {
  emu::Assert({"Gather", site}, baseOffset == 0, "\"srcBaseAddr is 0, as the emulator needs\"");
  emu::GatherElements(
      {"Gather", site},
      emu::TypeOf<T, float, half, bfloat16_t, int16_t, uint16_t, int32_t, uint32_t>(), count,
      dst.view, src.view, offsets.view);
}

}  // namespace EMU_CHIP_NAMESPACE
}  // namespace AscendC
