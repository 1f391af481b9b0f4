// Linked into an extension. When the process crashes, it prints which of the extension's own
// addresses were on the stack, innermost first. build/crash.py turns those into a line.
#include <dlfcn.h>
#include <execinfo.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include <initializer_list>

extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], __etext[];

namespace {

constexpr int kFrames = 48;
constexpr int kFaulting = 2;  // After the handler's own frame, and the kernel's trampoline.
struct sigaction before[NSIG];
Dl_info self;

void report(int signal) {
  sigaction(signal, &before[signal], nullptr);
  void* frames[kFrames];
  char line[4096 + 20 * kFrames];
  int count = backtrace(frames, kFrames);
  int length = snprintf(line, sizeof line, "\nkbench-crash %.4000s", self.dli_fname);
  int bare = length;
  for (int i = kFaulting; i < count; ++i) {
    char* address = static_cast<char*>(frames[i]) - (i > kFaulting);  // Within the call.
    if (address >= __ehdr_start && address < __etext) {
      length += snprintf(line + length, 20, " 0x%lx", address - __ehdr_start);
    }
  }
  line[length] = '\n';
  if (length > bare) (void)!write(STDERR_FILENO, line, length + 1);
  raise(signal);
}

__attribute__((constructor)) void install() {
  void* frame;
  backtrace(&frame, 1);  // Its first call loads a library, which a handler must not do.
  if (!dladdr(__ehdr_start, &self)) return;
  struct sigaction action = {};
  action.sa_handler = report;
  action.sa_flags = SA_ONSTACK;
  for (int signal : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) {
    sigaction(signal, &action, &before[signal]);
  }
}

}  // namespace
