// Kernels with every kind of parameter. Most report what they were given in `out`.
#include <pyopencl-complex.h>

#define ELEMENT short
typedef float real;
typedef real metres;
typedef unsigned char byte;
typedef float4 quad;
typedef cfloat_t phasor;
typedef __global float *floats;
typedef struct { uchar tag; float mass; int count; } particle;
struct pair { short a, b; };
typedef union { int i; float f; } either;
typedef enum { OFF, ON } state;
typedef enum { LEFT = -1, RIGHT = 1 } side;
typedef signed char int8_t;
typedef bool flag;
typedef float triple[3];
typedef struct { float x, y; } point;
typedef struct { float4 place, speed; } body;
typedef struct __attribute__((packed)) { float x, y, z; } tight;
typedef struct { int width, height; } image_t;
struct opaque;

#define ECHO(T) \
    __kernel void echo_##T(__global T *out, T value) { out[0] = value; }
ECHO(char) ECHO(uchar) ECHO(short) ECHO(ushort) ECHO(int) ECHO(uint) ECHO(long) ECHO(ulong)
ECHO(float) ECHO(real) ECHO(metres) ECHO(byte) ECHO(quad) ECHO(state) ECHO(either)
ECHO(float2) ECHO(float3) ECHO(float4) ECHO(uchar3) ECHO(int8) ECHO(short16)
ECHO(cfloat_t) ECHO(phasor) ECHO(particle) ECHO(int8_t) ECHO(side)

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
ECHO(double) ECHO(double2)
#endif

__kernel void echo_spelled(__global unsigned int *out, const unsigned value) { out[0] = value; }
__kernel void echo_macro(__global ELEMENT *out, ELEMENT value) { out[0] = value; }
__kernel void echo_tagged(__global struct pair *out, struct pair value) { out[0] = value; }
__kernel void echo_volatile(volatile __global int *restrict out, int value) { out[0] = value; }
__kernel void echo_pointer(floats out, float value) { out[0] = value; }
__kernel void echo_rows(__global float (*out)[2], float value) { out[0][0] = value; }
__kernel void echo_half(__global half *out, float value) { vstore_half(value, 0, out); }
__kernel void echo_void(__global void *out, int value) { *(__global int *)out = value; }
__kernel void echo_opaque(__global struct opaque *out, int value) { *(__global int *)out = value; }

// These only have their argument checked.
#define TAKE(T) __kernel void take_##T(__global const T *in) {}
TAKE(bool) TAKE(flag) TAKE(int8_t) TAKE(side) TAKE(size_t) TAKE(ptrdiff_t) TAKE(intptr_t)
TAKE(float3) TAKE(uchar3) TAKE(float4) TAKE(triple)
TAKE(point) TAKE(particle) TAKE(body) TAKE(tight) TAKE(image_t)
__kernel void take_points(__global point (*in)[2]) {}

#define FIRST(name, parameter) \
    __kernel void name(__global float *out, parameter) { out[0] = in ? in[0] : -1; }
FIRST(from_plain, __global float *in)
FIRST(from_const, __global const float *in)
FIRST(from_constant, __constant float *in)
FIRST(from_const_pointer, __global float *const in)
FIRST(from_const_typedef, __global const real *in)

__kernel void reverse(__global int *x, __local int *tile)
{
    size_t i = get_local_id(0);
    tile[i] = x[get_global_id(0)];
    barrier(CLK_LOCAL_MEM_FENCE);
    x[get_global_id(0)] = tile[get_local_size(0) - 1 - i];
}

__kernel void two_tiles(__local char *a, __local char *b) {}

#define REPORT_GRID \
    if (get_global_id(0) == get_global_offset(0) && get_global_id(1) == get_global_offset(1) \
            && get_global_id(2) == get_global_offset(2)) \
        for (int axis = 0; axis < 3; axis++) { \
            out[axis] = get_global_size(axis); \
            out[3 + axis] = get_local_size(axis); \
            out[6 + axis] = get_global_offset(axis); \
        }
__kernel void grid(__global int *out) { REPORT_GRID }
__kernel __attribute__((reqd_work_group_size(4, 2, 1)))
void tiled(__global int *out) { REPORT_GRID }

__kernel void nothing(void) {}
