//! Fine-tunes a pretrained ResNet-18 on a folder of photographs, with a new last layer.
//!
//!     cargo run --release --example finetune -- WEIGHTS FOLDER
//!
//! WEIGHTS is model.safetensors from <https://huggingface.co/timm/resnet18.a1_in1k>. FOLDER has a subfolder for each
//! class, or `train` and `val` that do.

use std::ops::ControlFlow;

use tare::prelude::*;
use tare::{Epoch, Error, ErrorKind};

fn main() -> tare::Result<()> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let [weights, folder] = arguments.as_slice() else {
        return Err(Error::new(ErrorKind::Invalid, "usage: finetune WEIGHTS FOLDER"));
    };
    let resnet = Architecture::built_in("resnet18")?;
    let data = Dataset::open(folder, resnet.input_shape())?;
    let model = resnet.with_outputs(data.classes().len())?.build()?;
    model.load_except(weights, &["fc"])?;
    let print = |epoch: &Epoch| {
        println!("{epoch}");
        ControlFlow::Continue(())
    };

    // The new layer learns alone at first: its early gradients are noise, and would harm the pretrained ones.
    println!("The last layer, on {data:?}");
    model.freeze("")?;
    model.unfreeze("fc")?;
    Trainer::new(&model, Adam::new(1e-2)).batch_size(32).schedule(Schedule::Cosine).on_epoch(print).fit(&data, 2)?;

    println!("All layers");
    model.unfreeze("")?;
    let trainer = Trainer::new(&model, AdamW::new(3e-4)).batch_size(32).schedule(Schedule::OneCycle);
    let trained = trainer.random_flip(true).random_crop(16).on_epoch(print).fit(&data, 4)?;
    println!("Saving finetuned.safetensors, for `tare predict --checkpoint`");
    trained.save("finetuned.safetensors")
}
