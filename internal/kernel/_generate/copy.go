package main

import (
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// streamFunction copies whole cache lines to an aligned dst.
func streamFunction() {
	declare("streamAVX2", "func(dst, src *byte, count int)")
	dst, src := argument("dst"), argument("src")
	countUp(64, func(index reg.Register) {
		for _, half := range []int{0, 32} {
			value := asm.YMM()
			asm.VMOVDQU(operand.Mem{Base: src, Index: index, Scale: 1, Disp: half}, value)
			asm.VMOVNTDQ(value, operand.Mem{Base: dst, Index: index, Scale: 1, Disp: half})
		}
	})
	asm.SFENCE()
	asm.VZEROUPPER()
	asm.RET()
}
