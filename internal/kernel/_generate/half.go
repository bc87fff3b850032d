package main

import (
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// The functions of half.go in package kernel, which convert eight elements at a time.
func halfFunctions() {
	widenFunction("widenFloat16", func(half operand.Mem, value reg.VecVirtual) { asm.VCVTPH2PS(half, value) })
	widenFunction("widenBFloat16", func(half operand.Mem, value reg.VecVirtual) {
		asm.VPMOVZXWD(half, value)
		asm.VPSLLD(operand.U8(16), value, value)
	})
	narrowFunction("narrowFloat16", func() narrowing {
		const toNearestEven = operand.U8(0)
		return func(value reg.VecVirtual, half operand.Mem) { asm.VCVTPS2PH(toNearestEven, value, half) }
	})
	narrowFunction("narrowBFloat16", func() narrowing {
		one, almostHalf := broadcastWord(1), broadcastWord(0x7fff)
		return func(value reg.VecVirtual, half operand.Mem) {
			rounded, upper := asm.YMM(), asm.XMM()
			asm.VPSRLD(operand.U8(16), value, rounded)
			asm.VPAND(one, rounded, rounded)
			asm.VPADDD(almostHalf, rounded, rounded)
			asm.VPADDD(value, rounded, rounded)
			asm.VPSRLD(operand.U8(16), rounded, rounded)
			asm.VEXTRACTI128(operand.U8(1), rounded, upper)
			asm.VPACKUSDW(upper, rounded.AsX(), upper)
			asm.VMOVDQU(upper, half)
		}
	})
}

type narrowing func(value reg.VecVirtual, half operand.Mem)

func broadcastWord(word uint32) reg.VecVirtual {
	scalar, all := asm.GP32(), asm.YMM()
	asm.MOVL(operand.U32(word), scalar)
	asm.VMOVD(scalar, all.AsX())
	asm.VPBROADCASTD(all.AsX(), all)
	return all
}

func widenFunction(name string, load func(half operand.Mem, value reg.VecVirtual)) {
	declare(name, "func(dst, src *byte, count int)")
	dst, src := argument("dst"), argument("src")
	countUp(8, func(index reg.Register) {
		value := asm.YMM()
		load(operand.Mem{Base: src, Index: index, Scale: 2}, value)
		asm.VMOVDQU(value, operand.Mem{Base: dst, Index: index, Scale: 4})
	})
	asm.VZEROUPPER()
	asm.RET()
}

// narrowFunction also leaves in lanes the largest magnitudes' bits.
func narrowFunction(name string, prepare func() narrowing) {
	declare(name, "func(dst, src *byte, count int, lanes *[8]uint32)")
	dst, src, store := argument("dst"), argument("src"), prepare()
	unsigned, largest := broadcastWord(0x7fffffff), asm.YMM()
	asm.VPXOR(largest, largest, largest)
	countUp(8, func(index reg.Register) {
		wide, value, magnitude := operand.Mem{Base: src, Index: index, Scale: 4}, asm.YMM(), asm.YMM()
		asm.PREFETCHT0(wide.Offset(prefetchBytes))
		asm.VMOVDQU(wide, value)
		asm.VPAND(unsigned, value, magnitude)
		asm.VPMAXUD(magnitude, largest, largest)
		store(value, operand.Mem{Base: dst, Index: index, Scale: 2})
	})
	asm.VMOVDQU(largest, operand.Mem{Base: argument("lanes")})
	asm.VZEROUPPER()
	asm.RET()
}
