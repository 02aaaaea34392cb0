// The one function of the library that CANN's compiler builds from step_launch.asc.
#pragma once

#include <cstdint>

// Starts one stage of the whole step on a stream, and does not wait for it.
extern "C" void launch_came_step(uint32_t cores, void* stream, uint8_t* table, int32_t stage,
                                 int64_t work);
