//go:build !purego

package kernel

func subtractBlock(difference, target, base *block) (largest uint32) {
	if vectorBytes == 0 {
		return subtractLoop(difference, target, base)
	}
	return subtractBlockAVX2(&difference[0], &target[0], &base[0])
}

func writeCodes(codes []byte, values *block, scale float32, bits int) {
	switch {
	case vectorBytes == 0:
		writeCodesLoop(codes, values, scale, bits)
	case bits == 8:
		writeCodes8AVX2(&codes[0], &values[0], scale)
	default:
		writeCodes4AVX2(&codes[0], &values[0], scale)
	}
}

func addCodes(dst, base *block, codes []byte, scale float32, bits int) {
	switch {
	case vectorBytes == 0:
		addCodesLoop(dst, base, codes, scale, bits)
	case bits == 8:
		addCodes8AVX2(&dst[0], &base[0], &codes[0], scale)
	default:
		addCodes4AVX2(&dst[0], &base[0], &codes[0], scale)
	}
}

// Each of these takes one whole block.

//go:noescape
func subtractBlockAVX2(difference, target, base *float32) uint32

//go:noescape
func writeCodes8AVX2(codes *byte, values *float32, scale float32)

//go:noescape
func writeCodes4AVX2(codes *byte, values *float32, scale float32)

//go:noescape
func addCodes8AVX2(dst, base *float32, codes *byte, scale float32)

//go:noescape
func addCodes4AVX2(dst, base *float32, codes *byte, scale float32)
