package main

import (
	"github.com/mmcloughlin/avo/operand"
)

const blockElements = 128

// eight emits the instructions that give eight integers, from an index on.
type eight = func(at int) vector

// blockFunctions writes the functions of blocks.go in package kernel, each unrolled over one block.
func blockFunctions() {
	vectorBytes = 32
	subtractBlockFunction()

	writeCodesFunction("writeCodes8AVX2", blockElements, asm.VPACKSSWB, func(code eight) eight {
		return code
	})
	writeCodesFunction("writeCodes4AVX2", blockElements/2, asm.VPACKUSWB, func(code eight) eight {
		bothBiases := integers(8 + 8<<4)
		return func(at int) vector {
			high := result(asm.VPSLLD, operand.U8(4), code(at+blockElements/2))
			return result(asm.VPADDD, bothBiases, result(asm.VPADDD, code(at), high))
		}
	})

	addCodesFunction("addCodes8AVX2", func(codes operand.Mem, add func(at int, code vector)) {
		for at := 0; at < blockElements; at += 8 {
			add(at, result(asm.VPMOVSXBD, codes.Offset(at)))
		}
	})
	addCodesFunction("addCodes4AVX2", func(codes operand.Mem, add func(at int, code vector)) {
		lowHalf, bias := integers(15), integers(8)
		for at := 0; at < blockElements/2; at += 8 {
			both := result(asm.VPMOVZXBD, codes.Offset(at))
			add(at, result(asm.VPSUBD, bias, and(lowHalf, both)))
			add(at+blockElements/2, result(asm.VPSUBD, bias, result(asm.VPSRLD, operand.U8(4), both)))
		}
	})
}

func array(name string) operand.Mem { return operand.Mem{Base: argument(name)} }

func integers(value uint32) vector {
	scalar, lane := asm.GP32(), asm.XMM()
	asm.MOVL(operand.U32(value), scalar)
	asm.VMOVD(scalar, lane)
	return result(asm.VPBROADCASTD, lane)
}

func broadcastScale() vector {
	return result(asm.VBROADCASTSS, asm.Load(asm.Param("scale"), asm.XMM()))
}

func subtractBlockFunction() {
	declare("subtractBlockAVX2", "func(difference, target, base *float32) uint32")
	difference, target, base := array("difference"), array("target"), array("base")
	magnitude, largest := integers(1<<31-1), zero()
	for at := 0; at < 4*blockElements; at += vectorBytes {
		value := result(asm.VSUBPS, base.Offset(at), result(asm.VMOVUPS, target.Offset(at)))
		asm.VMOVUPS(value, difference.Offset(at))
		asm.VPMAXUD(and(magnitude, value), largest, largest)
	}
	lower, all := halves(largest)
	asm.VPMAXUD(lower, all, all)
	for _, order := range []uint8{0b01_00_11_10, 0b10_11_00_01} {
		shuffled := asm.XMM()
		asm.VPSHUFD(operand.U8(order), all, shuffled)
		asm.VPMAXUD(shuffled, all, all)
	}
	out := asm.GP32()
	asm.VMOVD(all, out)
	asm.Store(out, asm.ReturnIndex(0))
	asm.VZEROUPPER()
	asm.RET()
}

// writeCodesFunction packs 32 bytes at a time. bytesOf turns the codes of eight elements into eight bytes, each
// still in a lane of its own.
func writeCodesFunction(name string, size int, pack instruction, bytesOf func(code eight) eight) {
	declare(name, "func(codes *byte, values *float32, scale float32)")
	codes, values, scale := array("codes"), array("values"), broadcastScale()
	// Packing works within each half of a vector, and this order undoes the interleaving.
	order, lanes := asm.GP64(), asm.XMM()
	asm.MOVQ(operand.U64(0x07_03_06_02_05_01_04_00), order)
	asm.VMOVQ(order, lanes)
	inOrder := result(asm.VPMOVZXBD, lanes)
	bytesAt := bytesOf(func(at int) vector {
		return result(asm.VCVTPS2DQ, single.div(result(asm.VMOVUPS, values.Offset(4*at)), scale))
	})
	for at := 0; at < size; at += 32 {
		first := result(asm.VPACKSSDW, bytesAt(at+8), bytesAt(at))
		second := result(asm.VPACKSSDW, bytesAt(at+24), bytesAt(at+16))
		asm.VMOVDQU(result(asm.VPERMD, result(pack, second, first), inOrder), codes.Offset(at))
	}
	asm.VZEROUPPER()
	asm.RET()
}

func addCodesFunction(name string, unpack func(codes operand.Mem, add func(at int, code vector))) {
	declare(name, "func(dst, base *float32, codes *byte, scale float32)")
	dst, base, scale := array("dst"), array("base"), broadcastScale()
	unpack(array("codes"), func(at int, code vector) {
		value := single.mul(result(asm.VCVTDQ2PS, code), scale)
		asm.VMOVUPS(result(asm.VADDPS, base.Offset(4*at), value), dst.Offset(4*at))
	})
	asm.VZEROUPPER()
	asm.RET()
}

func and(a, b vector) vector {
	out := newVector()
	asm.VPAND(a, b, out)
	return out
}
