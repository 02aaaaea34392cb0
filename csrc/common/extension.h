// Gives all extensions one set of host settings. basalt_npu._cpu owns it, because importing any
// part of basalt_npu loads that extension; the others borrow it through a capsule.
#pragma once

#include <pybind11/pybind11.h>

#include "common/host.h"

namespace basalt {

inline void export_host_settings(pybind11::module_& module) {
  install_fork_guard();
  module.attr("HOST_SETTINGS") = pybind11::capsule(host_settings);
}

inline void import_host_settings() {
  const pybind11::capsule shared =
      pybind11::module_::import("basalt_npu._cpu").attr("HOST_SETTINGS");
  host_settings = shared.get_pointer<HostSettings>();
}

}  // namespace basalt
