__kernel void affine(__global const float *x, __global float *y, float k)
{
    size_t i = get_global_id(0);
    y[i] = k * x[i] + 1.0f;
}

__kernel void count(__global const int *step, __global int *total, int times)
{
    size_t i = get_global_id(0);
    total[i] += times * step[i];
}

__kernel void count_at(__global const int *step, __global int *total, int offset, int times)
{
    size_t i = get_global_id(0);
    total[offset + i] += times * step[i];
}

// The arithmetic is unsigned, so that a long run may wrap around.
__kernel void add(__global const int *x, __global const int *y, __global int *total, int times)
{
    size_t i = get_global_id(0);
    total[i] += (uint)times * x[i] + y[i];
}

// Keeps one work-item busy for a time that grows in line with `rounds`.
__kernel void spin(__global uint *state, long rounds)
{
    uint x = state[0] | 1;
    for (long i = 0; i < rounds; i++) {
        x ^= x << 13;
        x ^= x >> 17;
        x ^= x << 5;
    }
    state[0] = x;
}
