#pragma once

#include <pybind11/pybind11.h>

namespace emu {

// Adds StepPlan and step_entry, which basalt_sim/emulator/step.py wraps.
void BindStep(pybind11::module_& module);

}  // namespace emu
