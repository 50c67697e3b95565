// Structs, written in the ways that sources write them. Each has a kernel that stores a value.
#include <pyopencl-complex.h>
#include "structs.h"
#include "structs.h"

#define ALIGNED(n) __attribute__((aligned(n)))
#define PACKED __attribute__((packed))
#define COORDINATES float x, y;
#define GENERATE(name) typedef struct { float gain; int shift; } name;
#define CORNER point
#define SIDE 2

/* typedef struct { int shift; float gain; } plain; */
typedef struct {
    float gain; // It's not `int other;`
    int shift;
} plain;

struct tagged { const float gain; volatile int shift; };
struct tagged make_tagged(struct tagged *from) { if (from) { return *from; } return *from; }
__constant struct tagged defaults = {1, 2};
typedef plain alias;
typedef struct later_s later;
struct later_s { float gain; int shift; };

#ifdef NO_SUCH_MACRO
typedef struct { int shift; float gain; char absent; } chosen;
#else
typedef struct { float gain; int shift; } *chosen_pointer, chosen;
#endif

typedef struct {
#if SIDE == 3
    long gain, absent;
#else
    float gain;
#endif
#ifdef NO_SUCH_MACRO
    short
#else
    int
#endif
        shift;
} branching;

typedef struct PACKED { float gain __attribute__((aligned(4))); int shift; } ALIGNED(4) decorated;

typedef struct { float x, y; } point;
typedef struct { float f1, f2; } numbered;
typedef struct { float length, step; } built_in_names;
typedef struct { uchar tag; float mass; int count; } particle;
typedef struct { point origin; CORNER corners[SIDE]; } nested;
typedef struct { struct { float x, y; } inner; int n; } inline_struct;
typedef short couple[2];
typedef struct { float m[SIDE][SIDE]; couple v; } arrays;
typedef struct { float3 place; float4 speed; } body;
typedef struct { cfloat_t z; } wave;
typedef struct { int kind; union { int i; float f; } as; } variant;
typedef struct { COORDINATES int n; } partly_shown;
GENERATE(generated)

#define ECHO(T) __kernel void echo_##T(__global T *out, T value) { *out = value; }
ECHO(plain) ECHO(alias) ECHO(later) ECHO(included) ECHO(chosen) ECHO(branching) ECHO(decorated)
ECHO(point) ECHO(numbered) ECHO(built_in_names) ECHO(particle) ECHO(nested) ECHO(inline_struct)
ECHO(arrays) ECHO(body) ECHO(wave) ECHO(variant) ECHO(partly_shown) ECHO(generated)

__kernel void echo_tagged(__global struct tagged *out, struct tagged value)
{ *(__global float *)out = value.gain; }

__kernel void take_pairs(__global point (*in)[2]) {}
