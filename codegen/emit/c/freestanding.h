/* A compiler for a microcontroller may have no C library's headers. The program that links the driver brings these. */
#include <float.h>
void *memmove(void *to, const void *from, size_t bytes);
void *memset(void *to, int value, size_t bytes);
int memcmp(const void *a, const void *b, size_t bytes);
float fmaxf(float a, float b);
float roundf(float x);
double round(double x);
