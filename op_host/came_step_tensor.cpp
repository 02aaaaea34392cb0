#include "came_step_tensor.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace came {
namespace {

constexpr int64_t MAX_ELEMENTS = int64_t{1} << 40;

bool IsFloating(Dtype dtype) { return dtype >= Dtype::FLOAT32 && dtype <= Dtype::BFLOAT16; }

void CheckDtypes(const StepTensor& tensor) {
  if (!IsFloating(tensor.paramDtype) || !IsFloating(tensor.gradDtype)) {
    throw std::invalid_argument("weights and gradients must be float32, float16 or bfloat16");
  }
  const Dtype momentum = tensor.momentumDtype;
  const bool takesCodes = tensor.factored && tensor.cols >= 8;
  if (momentum == Dtype::INT8 ? !takesCodes : !IsFloating(momentum) || momentum == Dtype::FLOAT16) {
    throw std::invalid_argument(
        "the momentum must be float32, bfloat16 or, with 8 columns or more, int8");
  }
}

}  // namespace

void CheckTensor(const StepTensor& tensor) {
  const auto refuse = [&](const std::string& rule) {
    throw std::invalid_argument(rule + ", got " + std::to_string(tensor.batch) + " of " +
                                std::to_string(tensor.rows) + " x " + std::to_string(tensor.cols));
  };
  if (std::min({tensor.batch, tensor.rows, tensor.cols}) < 0) {
    refuse("sizes must not be negative");
  }
  const auto atLeastOne = [](int64_t size) { return std::max<double>(size, 1); };
  if (atLeastOne(tensor.batch) * atLeastOne(tensor.rows) * atLeastOne(tensor.cols) > MAX_ELEMENTS) {
    refuse("a tensor must have at most 2^40 elements");
  }
  if (tensor.factored ? tensor.cols > MAX_COLS : tensor.batch != 1 || tensor.rows != 1) {
    refuse(tensor.factored ? "a matrix must have fewer than 2^30 columns"
                           : "a vector must be 1 of 1 x n");
  }
  if ((tensor.paramChannelsLast || tensor.gradChannelsLast) &&
      (tensor.channels < 1 || tensor.channels > MAX_COLS || tensor.positions < 1 ||
       tensor.positions > MAX_POSITIONS ||
       tensor.Size() % (tensor.channels * tensor.positions) != 0)) {
    refuse("a channels-last tensor must have whole outputs of at most 512 positions");
  }
  if (tensor.group < 0) {
    throw std::invalid_argument("a group must not be negative, got " +
                                std::to_string(tensor.group));
  }
  CheckDtypes(tensor);
}

}  // namespace came
