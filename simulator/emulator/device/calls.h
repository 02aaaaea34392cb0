// The untyped calls behind kernel_operator.h. They act on the core that the thread is running.
#pragma once

#include <cstddef>
#include <cstdint>

// The extension exports these, so that a kernel which is compiled later can link to it.
#pragma GCC visibility push(default)

namespace emu {

// A place in the kernel's source. As a default argument, Here() is the caller's.
struct Site {
  const char* file;
  int line;
  static Site Here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }
};

struct Call {
  const char* name;
  Site site;
};

enum Pipe : uint8_t { S, V, MTE2, MTE3, PIPE_COUNT };
enum class Type { FLOAT, HALF, BFLOAT16, INT8, INT16, UINT16, INT32, UINT32, INT64 };

// `lease` tells one AllocTensor of a buffer from the next, so that a stale tensor is noticed.
struct Local {
  int buffer = -1;
  uint32_t lease = 0;
  uint64_t offset = 0;
};

struct Global {
  uintptr_t base = 0;
  uint64_t offset = 0;
  bool bypassesL2 = false;
};

struct CopyShape {
  uint16_t rows;
  uint32_t rowBytes;
  int64_t globalGap;  // bytes
  int64_t localGap;   // blocks
  uint32_t reserved;
  uint32_t elementBytes;
};

// What a load puts around each row. `value` is null if the padding is left arbitrary.
struct Padding {
  uint32_t leftElements = 0;
  uint32_t rightElements = 0;
  const void* value = nullptr;
};

// An operand of a vector call. The strides count 32-byte blocks, unless a call says otherwise.
struct Operand {
  Local at;
  int64_t blockStride = 1;
  int64_t repeatStride = 8;
};

// A vector call handles `elements` in each repeat. With a count, there is one repeat of any length.
// With a mask, a repeat is at most 256 bytes.
struct Extent {
  enum Form { COUNT, MASK, MASK_WITHOUT_OVERLAP };
  int64_t elements;
  int64_t repeats = 1;
  Form form = COUNT;
};

int64_t CoreIndex();
int64_t CoreCount();
void Assert(Call call, bool holds, const char* condition);
uint16_t HalfBits(float value);
float HalfValue(uint16_t bits);

// `architecture` is the __NPU_ARCH__ that the kernel was compiled with.
void OpenPipe(Call call, void* pipe, int architecture);
void* OpenedPipe();
void ClosePipe() noexcept;
void ResetPipe(Call call);
int NewQueue(Call call, bool inbound, int depth, int buffers, uint32_t bytes);
Local NewScratch(Call call, uint32_t bytes);
Local Allocate(Call call, int queue);
void Enqueue(Call call, int queue, Local tensor);
Local Dequeue(Call call, int queue);
void Free(Call call, int queue, Local tensor);

void Load(Call call, Local dst, Global src, CopyShape shape, Padding padding);
void Store(Call call, Global dst, Local src, CopyShape shape);
// Reads what comes with the launch, and so costs nothing.
void ReadArgument(Call call, Global src, void* value, uint32_t bytes);
void ReadScalar(Call call, Global src, void* value, uint32_t bytes);
void ReadScalar(Call call, Local src, void* value, uint32_t bytes);
void WriteScalar(Call call, Local dst, const void* value, uint32_t bytes);

enum class Op {
  ADD,
  SUB,
  MUL,
  MAX,
  MIN,
  DIV,
  EXACT_DIV,
  AND,
  SHIFT_LEFT,
  SHIFT_RIGHT,
  ABS,
  SQRT,
  EXACT_SQRT,
  EXP,
};

void Binary(Call call, Op op, Type type, Extent extent, Operand dst, Operand a, Operand b);
// `b` points to a value of the type.
void WithScalar(Call call, Op op, Type type, Extent extent, Operand dst, Operand a, const void* b);
void Unary(Call call, Op op, Type type, Extent extent, Operand dst, Operand a);
// dst += a * b, in floats, with one rounding.
void MultiplyAdd(Call call, int64_t count, Local dst, Local a, float b);
void MultiplyAdd(Call call, int64_t count, Local dst, Local a, Local b);
enum class Rounding { NONE, NEAREST, TOWARDS_ZERO, TO_ODD };
void Convert(Call call, Extent extent, Operand dst, Type to, Operand src, Type from,
             Rounding rounding);
void Fill(Call call, Type type, Extent extent, Operand dst, const void* value);
void FillWithIndices(Call call, Local dst, int32_t first, int64_t count);
void BroadcastToBlocks(Call call, Type type, int64_t repeats, Operand dst, Local src);
// dst[i] is the element that starts offsets[i] bytes into src.
void GatherElements(Call call, Type type, int64_t count, Local dst, Local src, Local offsets);
// The ADD or MAX of floats in groups of 8 or 64. The stride of `dst` counts one repeat's results.
void ReduceGroups(Call call, Op op, int64_t group, Extent extent, Operand dst, Operand src);

void SetFlag(Call call, Pipe from, Pipe to, int32_t id);
void WaitFlag(Call call, Pipe from, Pipe to, int32_t id);
// PIPE_COUNT stands for all pipes.
void Barrier(Pipe pipe);
bool Saturates();
void SetSaturates(Call call, bool saturate);

}  // namespace emu

#pragma GCC visibility pop
