// The one function of the library that CANN's compiler builds from step_launch.asc.
#pragma once

#include <cstdint>

// Starts `count` launches of the whole step on a stream, and does not wait for them. Launch number
// i is came_step(table, work[i], lists[i]), on at most `cores` cores. Gives 0, or the aclError of
// the first call that failed, after which it has started no more.
extern "C" int launch_came_step(void* stream, uint32_t cores, uint8_t* table, int64_t count,
                                const int64_t* work, const int64_t* lists);
