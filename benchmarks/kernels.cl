__kernel void affine(__global const float *x, __global float *y, float k)
{
    size_t i = get_global_id(0);
    y[i] = k * x[i] + 1.0f;
}

__kernel void count(__global const int *step, __global int *total, int times)
{
    total[0] += times * step[0];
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
