#pragma once

#include <pybind11/pybind11.h>

namespace emu {

// Adds StepPlan and StepDevice, which basalt_sim/emulator/step.py describes.
void BindStep(pybind11::module_& module);

}  // namespace emu
