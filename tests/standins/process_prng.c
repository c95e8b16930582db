// Wine 8 lacks the library from which Rust programs take random numbers.

#include <windows.h>

BOOLEAN NTAPI SystemFunction036(PVOID buffer, ULONG len);

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *buffer, SIZE_T len) { return SystemFunction036(buffer, (ULONG)len); }
