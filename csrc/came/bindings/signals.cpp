// Swaps Python's handler of a signal, and leaves the process's own handler as it is.
#include <pybind11/pybind11.h>
#include <signal.h>

namespace py = pybind11;

namespace basalt {

// Python's signal.signal also installs the interpreter's C handler. That would remove one which
// faulthandler or a library has put in front of it, and reset flags such as SA_RESTART.
void bind_signals(py::module_& module) {
  module.def("keeping_c_handler", [](int number, const py::function& install, py::handle handler) {
    struct Restore {
      int number;
      struct sigaction action;
      ~Restore() { sigaction(number, &action, nullptr); }
    };
    struct sigaction action;
    if (sigaction(number, nullptr, &action) != 0) throw py::value_error("no such signal");
    const Restore restore{number, action};
    install(number, handler);
  });
}

}  // namespace basalt
