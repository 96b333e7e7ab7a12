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

// Nor can a blit copy rows. Each row is shared by `lanes` threads, which take every stride-th row, and move `unit`
// bytes at a time: 4 if everything is a multiple of that, and otherwise 1.

struct RowsJob {
	ulong dst, src, dst_pitch, src_pitch, width, height, unit, lanes, stride;
};

kernel void copy_rows(constant struct RowsJob *job [[buffer(0)]], device uchar *dst [[buffer(1)]],
		device const uchar *src [[buffer(2)]], uint index [[thread_position_in_grid]]) {
	uint first = index / (uint)job->lanes, lane = index % (uint)job->lanes;
	if (first >= job->stride)
		return;
	for (ulong row = first; row < job->height; row += job->stride) {
		device uchar *to = dst + job->dst + row * job->dst_pitch;
		device const uchar *from = src + job->src + row * job->src_pitch;
		for (ulong i = lane * job->unit; i < job->width; i += job->lanes * job->unit) {
			if (job->unit == 4)
				*(device uint *)(to + i) = *(device const uint *)(from + i);
			else
				to[i] = from[i];
		}
	}
}
