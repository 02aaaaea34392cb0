#include "came_step_constants.h"

#include <algorithm>
#include <cstring>
#include <random>

namespace came {
namespace {

constexpr int64_t BLOCK_WORDS = 8;
// The kernel rounds each buffer up to this.
constexpr int64_t BUFFER_UNIT = 128;

int64_t Blocks(int64_t words) { return RoundUp(words, BLOCK_WORDS); }

std::vector<uint32_t> MakeRoundingWords() {
  RoundingWords words;
  std::fill_n(words.bfloat16Bits, BLOCK_WORDS, 0xFFFF0000);
  std::fill_n(words.signAndExponent, BLOCK_WORDS, 0xFF800000);
  // The standard fixes this generator's output, so every host writes the same table.
  std::mt19937 generator;
  std::vector<bool> isTaken(1 << 16);
  for (uint32_t& word : words.noise) {
    do {
      word = generator() >> 16 | 1;
    } while (isTaken[word]);
    isTaken[word] = true;
  }
  std::vector<uint32_t> flat(sizeof words / sizeof(uint32_t));
  std::memcpy(flat.data(), &words, sizeof words);
  return flat;
}

// Lays out a stack's buffers and lists. Given `offsets`, it also fills those in.
Stack LayOut(const StackShape& shape, std::vector<uint32_t>* offsets) {
  const auto [matrices, rows, cols, pitch, hasStridedRows, hasCodes] = shape;
  const int64_t allRows = matrices * rows;
  int64_t tileFloats =
      (hasStridedRows && pitch <= MAX_NARROW_PITCH ? Blocks(allRows) : allRows) * pitch;
  int64_t offsetCount = 0;
  // Adds a list of `count` positions of floats, and gives where it starts.
  const auto add = [&](bool isInOrder, int64_t count, auto position) {
    if (isInOrder) {
      return IN_ORDER;
    }
    for (int64_t i = 0; offsets != nullptr && i < Blocks(count); ++i) {
      offsets->push_back(i < count ? position(i) * sizeof(float) : 0);
    }
    tileFloats = std::max(tileFloats, count);
    offsetCount += Blocks(count);
    return static_cast<int32_t>(offsetCount - Blocks(count));
  };
  const auto addMembers = [&](bool isInOrder, int64_t members, int64_t groups, auto position) {
    return add(isInOrder, members * Blocks(groups), [=](int64_t i) {
      const int64_t group = i % Blocks(groups);
      return group < groups ? position(group, i / Blocks(groups)) : 0;
    });
  };

  const int64_t r = rows, c = cols, p = pitch;  // C++17's lambdas cannot capture the bindings.
  Stack stack{};
  if (!hasStridedRows) {
    stack.byRow = {
        addMembers(c == 1, c, allRows, [=](int64_t row, int64_t j) { return row * p + j; }),
        add(c == 1, allRows * p, [=](int64_t i) { return i / p; })};
  }
  if (matrices > 1) {
    const bool colsAreElements = r == 1 && p == c;
    stack.byCol = {
        addMembers(colsAreElements, r, matrices * c,
                   [=](int64_t col, int64_t i) { return (col / c * r + i) * p + col % c; }),
        add(colsAreElements, allRows * p,
            [=](int64_t i) { return i / p / r * c + std::min(i % p, c - 1); })};
    stack.byMatrix = {
        addMembers(r == 1, r, matrices, [=](int64_t matrix, int64_t i) { return matrix * r + i; }),
        add(c == 1, matrices * c, [=](int64_t col) { return col / c; })};
  }
  stack.matrices = matrices;
  stack.hasStridedRows = hasStridedRows;
  stack.offsetCount = offsetCount;
  stack.tileFloats = RoundUp(tileFloats, BUFFER_UNIT);
  stack.sideFloats = RoundUp(Blocks(allRows) + Blocks(matrices * cols) + matrices, BUFFER_UNIT);
  stack.spareFloats = offsetCount == 0 ? 0 : RoundUp(tileFloats / 8 + 64, BUFFER_UNIT);
  return stack;
}

}  // namespace

bool StackShape::Fits() const {
  if (matrices * rows * pitch > STACK_FLOATS || cols > MAX_PANEL_COLS ||
      (hasStridedRows && matrices * rows > MAX_TILE_ROWS)) {
    return false;
  }
  const Stack stack = LayOut(*this, nullptr);
  const int64_t scales = hasCodes ? matrices * rows * CeilDivide(cols, SCALE_COLS) : 0;
  const int64_t others = stack.spareFloats + stack.offsetCount + scales;
  return 3 * stack.tileFloats + 4 * stack.sideFloats + others <= STACK_FLOATS;
}

TableConstants::TableConstants(int64_t place) : place_(place) {
  static const std::vector<uint32_t> ROUNDING_WORDS = MakeRoundingWords();
  Append(ROUNDING_WORDS);
}

int64_t TableConstants::Append(const std::vector<uint32_t>& words) {
  const int64_t place = place_ + words_.size() * sizeof(uint32_t);
  words_.insert(words_.end(), words.begin(), words.end());
  words_.resize(Blocks(words_.size()));
  return place;
}

Stack TableConstants::StackOf(const StackShape& shape) {
  const auto [entry, isNew] = stacks_.try_emplace(
      {shape.matrices, shape.rows, shape.cols, shape.hasStridedRows ? shape.pitch : 0});
  if (isNew) {
    std::vector<uint32_t> offsets;
    entry->second = LayOut(shape, &offsets);
    entry->second.offsets = Append(offsets);
  }
  return entry->second;
}

ChannelsLast TableConstants::ChannelsLastOf(const StepTensor& tensor) {
  const int64_t positions = tensor.positions;
  const int64_t outputSize = tensor.channels * positions;
  const int64_t outputs =
      std::max<int64_t>(std::min(tensor.Size(), int64_t{TRANSPOSE_CHUNK}) / outputSize, 1);
  // A part of an output is copied row by row, so its rows are whole blocks in any dtype.
  const int64_t channels =
      outputSize <= TRANSPOSE_CHUNK ? tensor.channels : TRANSPOSE_CHUNK / positions / 16 * 16;
  const auto [entry, isNew] = transposes_.try_emplace({outputs, channels, positions});
  if (isNew) {
    std::vector<uint32_t> toContiguous(outputs * channels * positions);
    std::vector<uint32_t> toChannelsLast(toContiguous.size());
    for (uint32_t i = 0; i < toContiguous.size(); ++i) {
      const int64_t output = i / positions / channels;
      toContiguous[i] = (output * positions + i % positions) * channels + i / positions % channels;
      toChannelsLast[toContiguous[i]] = i;
    }
    entry->second = {Append(toContiguous), Append(toChannelsLast)};
  }
  return ChannelsLast{0,
                      tensor.channels,
                      static_cast<int32_t>(positions),
                      static_cast<int32_t>(outputs),
                      channels,
                      entry->second[0],
                      entry->second[1]};
}

}  // namespace came
