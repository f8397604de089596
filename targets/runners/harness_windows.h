/* What harness.c needs of Windows. */
#define WIN32_LEAN_AND_MEAN
#include <fcntl.h>
#include <io.h>
#include <windows.h>

static size_t page_size(void) {
  SYSTEM_INFO system;
  GetSystemInfo(&system);
  return system.dwPageSize;
}

static void use_binary_streams(void) {
  for (int stream = 0; stream < 3; stream++) _setmode(stream, _O_BINARY);
}

static uint64_t nanoseconds(void) {
  LARGE_INTEGER ticks, rate;
  QueryPerformanceCounter(&ticks);
  QueryPerformanceFrequency(&rate);
  return (uint64_t)((double)ticks.QuadPart * 1e9 / (double)rate.QuadPart);
}

static void *fenced_pages(size_t bytes) {
  char *mapping = VirtualAlloc(NULL, bytes + 2 * page, MEM_RESERVE, PAGE_NOACCESS);
  return mapping ? VirtualAlloc(mapping + page, bytes, MEM_COMMIT, PAGE_READWRITE) : NULL;
}

static void make_read_only(void *pages, size_t bytes) {
  DWORD before;
  VirtualProtect(pages, bytes, PAGE_READONLY, &before);
}

static LONG WINAPI on_exception(EXCEPTION_POINTERS *pointers) {
  const EXCEPTION_RECORD *record = pointers->ExceptionRecord;
  const DWORD code = record->ExceptionCode;
  if (code >> 28 != 0xc && code != EXCEPTION_BREAKPOINT) return EXCEPTION_CONTINUE_SEARCH; /* it is no error */
  if (code == EXCEPTION_ACCESS_VIOLATION) report_if_stray((const void *)record->ExceptionInformation[1]);
  fail("crashed", "was ended by the exception 0x%lx", code);
  return EXCEPTION_CONTINUE_SEARCH;
}

static DWORD WINAPI end_on_time(void *milliseconds) {
  Sleep((DWORD)(uintptr_t)milliseconds);
  fail("timeout", "");
  return 0;
}

static void catch_faults(uint64_t limit_microseconds) {
  ULONG spare = 1 << 16; /* so that a stack overflow is reported too */
  SetThreadStackGuarantee(&spare);
  AddVectoredExceptionHandler(1, on_exception);
  const uint64_t milliseconds = limit_microseconds / 1000;
  CreateThread(NULL, 0, end_on_time, (void *)(uintptr_t)(milliseconds < INFINITE ? milliseconds : INFINITE), 0, NULL);
}
