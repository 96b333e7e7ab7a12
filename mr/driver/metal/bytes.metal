// What a blit cannot do: write bytes at any offset. Each thread takes every stride-th byte.

struct Job {
	ulong dst, src, size, stride, pattern;
};

kernel void copy_bytes(constant struct Job *job [[buffer(0)]], device uchar *dst [[buffer(1)]],
		device const uchar *src [[buffer(2)]], uint first [[thread_position_in_grid]]) {
	for (ulong i = first; i < job->size; i += job->stride)
		dst[job->dst + i] = src[job->src + i];
}

kernel void fill_bytes(constant struct Job *job [[buffer(0)]], device uchar *dst [[buffer(1)]],
		uint first [[thread_position_in_grid]]) {
	for (ulong i = first; i < job->size; i += job->stride)
		dst[job->dst + i] = (uchar)(job->pattern >> (i % 4 * 8));
}
