// Stands in for CANN's header: an OpDef that only remembers what it is told.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "contexts.h"

namespace ops {

enum Option { OPTIONAL, REQUIRED };

class OpParamDef {
 public:
  OpParamDef& ParamType(Option value) { return Set(option, value); }
  OpParamDef& DataType(std::vector<ge::DataType> values) { return Set(dtypes, values); }
  OpParamDef& Format(std::vector<ge::Format> values) { return Set(formats, values); }
  OpParamDef& UnknownShapeFormat(std::vector<ge::Format> values) {
    return Set(unknownShapeFormats, values);
  }
  OpParamDef& AutoContiguous() { return *this; }

  std::string name;
  Option option = REQUIRED;
  std::vector<ge::DataType> dtypes{};
  std::vector<ge::Format> formats{};
  std::vector<ge::Format> unknownShapeFormats{};

 private:
  template <typename T>
  OpParamDef& Set(T& field, const T& value) {
    field = value;
    return *this;
  }
};

// The flags steer CANN's compiler, which has no counterpart here. One of them can change results,
// so it is remembered.
class OpAICoreConfig {
 public:
  OpAICoreConfig& DynamicCompileStaticFlag(bool) { return *this; }
  OpAICoreConfig& DynamicFormatFlag(bool) { return *this; }
  OpAICoreConfig& DynamicRankSupportFlag(bool) { return *this; }
  OpAICoreConfig& DynamicShapeSupportFlag(bool) { return *this; }
  OpAICoreConfig& NeedCheckSupportFlag(bool) { return *this; }
  OpAICoreConfig& PrecisionReduceFlag(bool value) {
    precisionReduce = value;
    return *this;
  }

  bool precisionReduce = true;
};

template <typename Context>
using Callback = ge::graphStatus (*)(Context*);

class OpAICoreDef {
 public:
  OpAICoreDef& SetTiling(Callback<gert::TilingContext> callback) {
    tiling = callback;
    return *this;
  }
  OpAICoreDef& AddConfig(const char* soc, OpAICoreConfig& config) {
    socs.emplace_back(soc);
    precisionReduce = precisionReduce || config.precisionReduce;
    return *this;
  }

  Callback<gert::TilingContext> tiling = nullptr;
  std::vector<std::string> socs;
  bool precisionReduce = false;  // On any of the SoCs.
};

class OpDef {
 public:
  explicit OpDef(const char* opType) : type(opType) {}

  OpParamDef& Input(const char* name) { return inputs.emplace_back(OpParamDef{name}); }
  OpParamDef& Output(const char* name) { return outputs.emplace_back(OpParamDef{name}); }
  OpDef& SetInferShape(Callback<gert::InferShapeContext> callback) {
    inferShape = callback;
    return *this;
  }
  OpDef& SetInferDataType(Callback<gert::InferDataTypeContext> callback) {
    inferDataType = callback;
    return *this;
  }
  OpAICoreDef& AICore() { return aiCore; }

  std::string type;
  std::deque<OpParamDef> inputs;
  std::deque<OpParamDef> outputs;
  Callback<gert::InferShapeContext> inferShape = nullptr;
  Callback<gert::InferDataTypeContext> inferDataType = nullptr;
  OpAICoreDef aiCore;
};

// The one operator of the program.
const OpDef& Registered();

}  // namespace ops

#define OP_ADD(Op)                \
  const OpDef& Registered() {     \
    static const Op defined(#Op); \
    return defined;               \
  }                               \
  static_assert(true)
