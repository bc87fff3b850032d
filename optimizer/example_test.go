package optimizer_test

import (
	"fmt"
	"log"
	"math"

	"github.com/optstate/optstate/optimizer"
)

// Nesterov's method on f(x) = x²/2, whose gradient at a point is that point.
func Example() {
	s, err := optimizer.New(optimizer.Nesterov, optimizer.Hyperparameters{LR: 0.5, Momentum: 0.5}, []float64{4})
	if err != nil {
		log.Fatal(err)
	}
	for range 4 {
		gradient := []float64{s.Probe()[0]}
		if _, err := s.Step(gradient); err != nil {
			log.Fatal(err)
		}
		fmt.Println(s.Parameters, s.Velocity)
	}
	// Output:
	// [2] [-2]
	// [0.5] [-1.5]
	// [-0.125] [-0.625]
	// [-0.21875] [-0.09375]
}

// The two conventions part ways when the learning rate changes.
func ExampleRule() {
	for _, rule := range []optimizer.Rule{optimizer.Momentum, optimizer.HeavyBall} {
		s, err := optimizer.New(rule, optimizer.Hyperparameters{LR: 0.1, Momentum: 0.9}, []float64{0})
		if err != nil {
			log.Fatal(err)
		}
		for _, lr := range []float64{0.1, 0.01} {
			s.Hyperparameters.LR = lr
			if _, err := s.Step([]float64{1}); err != nil {
				log.Fatal(err)
			}
		}
		fmt.Printf("%s %.6f\n", rule, s.Parameters[0])
	}
	// Output:
	// momentum -0.119000
	// heavy-ball -0.200000
}

func ExampleState_Step() {
	s, err := optimizer.New(optimizer.AdamW, optimizer.AdamW.Defaults(), []float32{1, 2})
	if err != nil {
		log.Fatal(err)
	}
	_, err = s.Step([]float32{0.5, float32(math.NaN())})
	fmt.Println(err)
	fmt.Println(s.Parameters, s.Updates)
	// Output:
	// element 1 of the gradient is NaN
	// [1 2] 0
}

// One update, applied in place in two chunks.
func ExampleApply() {
	x, v, gradient := []float32{2, 1}, []float32{0, 0}, []float32{2, 4}
	update := optimizer.Momentum.Plan(optimizer.Hyperparameters{LR: 0.25, Momentum: 0.8}, optimizer.Progress{})
	for i := range 2 {
		chunk := optimizer.Slots[float32]{Parameters: x[i : i+1], Velocity: v[i : i+1]}
		if _, err := optimizer.Apply(update, chunk, chunk, gradient[i:i+1]); err != nil {
			log.Fatal(err)
		}
	}
	fmt.Println(x, v, update.Next().Updates)
	// Output: [1.5 0] [2 4] 1
}

func ExampleConvertVelocity() {
	v := []float64{2, 4}
	if err := optimizer.ConvertVelocity(v, optimizer.Momentum, optimizer.HeavyBall, 0.25); err != nil {
		log.Fatal(err)
	}
	fmt.Println(v)
	// Output: [-0.5 -1]
}
