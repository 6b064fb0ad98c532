//! Model files and weights, through the library.

use std::collections::BTreeMap;
use std::fs;

use serde_json::Value;
use tare::{Architecture, Device, ErrorKind, Model, Tensor};

use crate::{Desk, TINY, assert_mentions, fixture};

fn build(text: &str) -> Model {
    text.parse::<Architecture>().unwrap().build().unwrap()
}

fn values(model: &Model) -> Vec<Vec<f32>> {
    model.state_dict().iter().map(|(_, value)| value.to_vec().unwrap()).collect()
}

#[test]
fn a_bad_model_file_names_the_line_and_the_cause() {
    for (old, new, causes) in [
        ("out_channels", "out_chanels", ["line 5", "'out_chanels'", "out_channels, kernel_size"]),
        ("std =", "sdt =", ["line 3", "'sdt'", "mean, std"]),
        ("\"relu\"", "\"rellu\"", ["line 7", "'rellu'", "leaky_relu"]),
        ("type = \"relu\"", "", ["line 7", "type", "conv2d"]),
        ("\"relu\"", "\"relu\", p = 1", ["line 7", "'p'", "relu takes"]),
        (", kernel_size = 2", "", ["line 8", "kernel_size", "missing"]),
        ("kernel_size = 2", "kernel_size = 0", ["line 8", "kernel_size", "not 0"]),
        ("kernel_size = 2", "kernel_size = [2, 2, 2]", ["line 8", "[height, width]", "not [2, 2, 2]"]),
        ("kernel_size = 3", "kernel_size = -3", ["line 5", "kernel_size", "not -3"]),
        ("\"same\"", "\"same\", stride = 2", ["line 5", "layer 0", "stride"]),
        ("\"same\"", "1, groups = 2", ["line 5", "layer 0", "groups"]),
        ("p = 0.2", "p = 1.5", ["line 10", "0 to 1", "1.5"]),
        ("[0.3]", "[0]", ["line 3", "std", "above 0"]),
        ("[0.4]", "[0.4, 0.5]", ["line 2", "2 values", "1 channels"]),
        ("[1, 6, 6]", "[1, 6, 6", ["line ", ": ", ""]),
        ("[1, 6, 6]", "[1, 4000000000, 4000000000]", ["line 1", "268435456 values", "4000000000"]),
        ("= 3, padding", "= 3, stride = 16777216, padding", ["line 5", "16777216", "below 2^24"]),
        ("\"flatten\"", "\"tanh\"", ["line 11: layer 6", "[N, 4, 3, 3]", "flatten"]),
        ("\"batch_norm\"", "\"flatten\"", ["line 8: layer 3", "[N, C, H, W]", "144]"]),
    ] {
        assert_mentions(&TINY.replace(old, new).parse::<Architecture>().unwrap_err().to_string(), &causes);
    }
}

const NESTED: &str = r#"input = [2, 4, 6]
layers = [
  { type = "residual", layers = [
    { type = "conv2d", out_channels = 4, kernel_size = 1 },
    { type = "residual", layers = [{ type = "group_norm", num_groups = 2 }] },
  ], shortcut = [{ type = "conv2d", out_channels = 4, kernel_size = 3, padding = 1 }] },
  { type = "flatten" },
]
"#;

#[test]
fn a_residual_block_adds_its_layers_to_its_shortcut() -> tare::Result<()> {
    use tare::{Conv2d, GroupNorm};
    let model = build(NESTED);
    let names = ["0.layers.0", "0.layers.1.layers.0", "0.shortcut.0"];
    let names = names.iter().flat_map(|name| [format!("{name}.weight"), format!("{name}.bias")]);
    assert!(model.state_dict().into_iter().map(|(name, _)| name).eq(names));

    let first = Model::new(Conv2d::new(2, 4, 1));
    let norm = Model::new(GroupNorm::new(2, 4));
    let shortcut = Model::new(Conv2d::new(2, 4, 3).padding(1));
    let own = [first.parameters(), norm.parameters(), shortcut.parameters()].concat();
    own.iter().zip(values(&model)).try_for_each(|(parameter, values)| parameter.set(values))?;
    let x = Tensor::randn(&[3, 2, 4, 6], Device::cpu())?;
    let inner = first.forward(&x)?;
    let expected = ((norm.forward(&inner)? + inner)? + shortcut.forward(&x)?)?.to_vec()?;

    let desk = Desk::new();
    model.save(desk.path("nested.safetensors"))?;
    let output = Model::open(desk.path("nested.safetensors"))?.forward(&x)?.to_vec()?;
    assert!(output.len() == expected.len() && output.iter().zip(expected).all(|(ours, it)| (ours - it).abs() < 1e-5));
    Ok(())
}

#[test]
fn a_mistake_in_a_block_names_its_line() {
    for (old, new, causes) in [
        ("num_groups = 2", "num_groups = 3", ["line 5", "3 groups"]),
        (", num_groups = 2", "", ["line 5", "num_groups"]),
        ("shortcut", "shortkut", ["line 6", "layers, shortcut"]),
        ("4, kernel_size = 3", "1, kernel_size = 3", ["line 3: layer 0", "`shortcut`"]),
        ("[{ type = \"group_norm\", num_groups = 2 }]", "[]", ["line 5", "must be a list"]),
    ] {
        assert_mentions(&NESTED.replace(old, new).parse::<Architecture>().unwrap_err().to_string(), &causes);
    }
    let deep = format!("input = [2]\nlayers = {}", "[{ type = 'residual', layers = ".repeat(5000));
    assert_mentions(&deep.parse::<Architecture>().unwrap_err().to_string(), &["line 2"]);
}

#[test]
fn built_in_models_have_the_parameters_of_their_pytorch_twins() {
    for (name, count) in [("mlp", 1_796_010), ("lenet", 421_642), ("cnn5", 2_029_898), ("resnet18", 11_689_512)] {
        let model = Architecture::built_in(name).unwrap().build().unwrap();
        assert_eq!(model.parameters().iter().map(|one| one.shape().iter().product::<usize>()).sum::<usize>(), count);
    }
    let resnet = Architecture::built_in("resnet18").unwrap().with_outputs(5).unwrap().build().unwrap();
    let tensors = resnet.state_dict();
    let shape = |wanted: &str| tensors.iter().find(|(name, _)| name == wanted).unwrap().1.shape();
    assert_eq!(tensors.len(), 122);
    assert_eq!(shape("layer2.0.downsample.0.weight"), [128, 64, 1, 1]);
    assert_eq!(shape("layer4.1.bn2.running_var"), [512]);
    assert_eq!(shape("fc.weight"), [5, 512]);
}

/// scripts/check_interop.py made these files with PyTorch.
#[test]
fn pytorch_weights_of_each_type_give_pytorch_logits() {
    let expected: Value = serde_json::from_slice(&fs::read(fixture("pytorch/logits.json")).unwrap()).unwrap();
    let numbers = |key: &str| serde_json::from_value::<Vec<f32>>(expected[key].clone()).unwrap();
    let architecture = Architecture::open(fixture("every_layer.toml")).unwrap();
    let input = Tensor::new(&numbers("input"), &[&[1], architecture.input_shape()].concat(), Device::cpu()).unwrap();
    for kind in ["float32", "float16", "bfloat16"] {
        let model = architecture.build().unwrap();
        model.load(fixture(&format!("pytorch/{kind}.safetensors"))).unwrap();
        model.eval();
        let logits = model.forward(&input).unwrap().to_vec().unwrap();
        assert_eq!(logits.len(), numbers(kind).len());
        assert!(
            logits.iter().zip(numbers(kind)).all(|(ours, theirs)| (ours - theirs).abs() < 1e-5),
            "{kind}: {logits:?}"
        );
    }
}

/// That script also had ONNX Runtime run this file.
#[test]
fn onnx_export_is_the_graph_that_was_checked() {
    let (desk, model) = (Desk::new(), Architecture::open(fixture("every_layer.toml")).unwrap().build().unwrap());
    model.load(fixture("pytorch/float32.safetensors")).unwrap();
    model.export_onnx(desk.path("model.onnx")).unwrap();
    assert!(desk.read("model.onnx") == fs::read(fixture("pytorch/float32.onnx")).unwrap());
    assert_eq!(Model::new(tare::Relu).export_onnx(desk.path("none.onnx")).unwrap_err().kind(), ErrorKind::Invalid);
}

#[test]
fn a_mismatch_lists_every_fault_and_changes_nothing() {
    let desk = Desk::new();
    build(TINY).seed(1).save(desk.path("tiny")).unwrap();
    let other = TINY.replace("\"batch_norm\"", "\"tanh\"").replace("\"relu\"", "\"layer_norm\"");
    let model = build(&other.replace("out_features = 3", "out_features = 4"));
    let before = values(&model);
    let faults = [
        "misshapen: 6.weight is [3, 36] in the file, [4, 36] in the model",
        "misshapen: 6.bias",
        "missing: 2.weight [6]",
        "missing: 2.bias",
        "extra: 1.weight [4]",
        "extra: 1.running_var",
    ];
    assert_mentions(&model.load(desk.path("tiny")).unwrap_err().to_string(), &faults);
    assert_mentions(&model.load_except(desk.path("tiny"), &["fc"]).unwrap_err().to_string(), &["'fc'"]);
    assert_eq!(values(&model), before);
    model.load_except(desk.path("tiny"), &["1", "2", "6"]).unwrap();
    assert!(values(&model)[..2] == values(&build(TINY).seed(1))[..2] && values(&model)[2..] == before[2..]);
}

#[test]
fn a_short_newer_or_diverged_file_is_an_error_and_changes_nothing() {
    let desk = Desk::new();
    build(TINY).seed(1).save(desk.path("whole")).unwrap();
    let (whole, model) = (desk.read("whole"), build(TINY));
    let before = values(&model);
    for len in [0, 7, 100, whole.len() - 1] {
        desk.write("short", &whole[..len]);
        assert_eq!(model.load(desk.path("short")).unwrap_err().kind(), ErrorKind::Data);
    }
    let (mut newer, mark) = (whole.clone(), b"\"tare.version\":\"");
    newer[whole.windows(mark.len()).position(|bytes| bytes == mark).unwrap() + mark.len()] = b'9';
    desk.write("newer", newer);
    assert_mentions(&model.load(desk.path("newer")).unwrap_err().to_string(), &["version 9", "upgrade"]);
    let diverged = build(TINY);
    diverged.parameters_of("6.weight").unwrap()[0].set(vec![f32::NAN; 108]).unwrap();
    diverged.save(desk.path("nan")).unwrap();
    assert_mentions(&model.load(desk.path("nan")).unwrap_err().to_string(), &["not finite: 6.weight"]);
    assert_eq!(values(&model), before);

    Model::open(desk.path("whole")).unwrap().save(desk.path("again")).unwrap();
    assert!(desk.read("again") == whole);
}

#[test]
fn a_checksum_outlasts_another_layout_but_not_other_values() {
    let desk = Desk::new();
    build(TINY).seed(1).save(desk.path("ours")).unwrap();
    let ours = desk.read("ours");
    let header = safetensors::SafeTensors::read_metadata(&ours).unwrap().1;
    let mut metadata = BTreeMap::from_iter(header.metadata().clone().unwrap());
    metadata.insert("author".into(), "someone".into());
    let rewrite = |file: &[u8], metadata: &BTreeMap<String, String>| {
        let tensors = safetensors::SafeTensors::deserialize(file).unwrap().tensors();
        desk.write("theirs", safetensors::serialize(tensors, Some(metadata.clone().into_iter().collect())).unwrap());
        Model::open(desk.path("theirs"))
    };
    assert_eq!(values(&rewrite(&ours, &metadata).unwrap()), values(&build(TINY).seed(1)));
    let edited = [&ours[..ours.len() - 4], &[0; 4]].concat();
    assert_mentions(&rewrite(&edited, &metadata).unwrap_err().to_string(), &["damaged", "tare.checksum", "on purpose"]);
    metadata.remove("tare.checksum");
    assert_eq!(rewrite(&edited, &metadata).unwrap().parameters_of("6.weight").unwrap()[0].to_vec().unwrap()[107], 0.0);
}

/// Writes tensors of one value each, as PyTorch's tools do.
fn write_scalars(desk: &Desk, name: &str, tensors: &[(&str, f32)], metadata: &[(&str, &str)]) {
    let mut header = serde_json::json!({ "__metadata__": {} });
    metadata.iter().for_each(|&(key, value)| header["__metadata__"][key] = value.into());
    for (at, (name, _)) in tensors.iter().enumerate() {
        header[name] = serde_json::json!({ "dtype": "F32", "shape": [1, 1], "data_offsets": [4 * at, 4 * at + 4] });
    }
    let header = header.to_string();
    let values: Vec<u8> = tensors.iter().flat_map(|(_, value)| value.to_le_bytes()).collect();
    desk.write(name, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &values].concat());
}

#[test]
fn wrapped_names_and_tied_weights_load() {
    let desk = Desk::new();
    let layer = || tare::Linear::new(1, 1).bias(false);
    let apart = Model::new(tare::Sequential::new().push(layer()).push(layer()));
    for prefix in ["module.", "_orig_mod.", "_orig_mod.module."] {
        write_scalars(
            &desk,
            "wrapped",
            &[(&format!("{prefix}0.weight"), 2.0), (&format!("{prefix}1.weight"), 3.0)],
            &[],
        );
        apart.load(desk.path("wrapped")).unwrap();
        assert_eq!(values(&apart), [[2.0], [3.0]]);
    }
    write_scalars(&desk, "once", &[("module.0.weight", 5.0)], &[("module.1.weight", "module.0.weight")]);
    apart.load(desk.path("once")).unwrap();
    assert_eq!(values(&apart), [[5.0], [5.0]]);

    let shared = layer();
    let tied = Model::new(tare::Sequential::new().push(shared.clone()).push(shared));
    write_scalars(&desk, "bare", &[("1.weight", 7.0)], &[]);
    tied.load(desk.path("bare")).unwrap();
    assert_eq!(values(&tied), [[7.0], [7.0]]);
    assert_mentions(&apart.load(desk.path("bare")).unwrap_err().to_string(), &["missing: 0.weight"]);
    assert_mentions(&tied.load(desk.path("wrapped")).unwrap_err().to_string(), &["tied", "0.weight and 1.weight"]);
}

#[test]
fn stored_mean_and_std_apply_in_prediction_and_export() {
    let desk = Desk::new();
    let model = build("input = [1]\nlayers = [{ type = 'linear', out_features = 1, bias = false }]");
    model.parameters()[0].set(vec![1.0]).unwrap();
    model.normalize(&[10.0], &[2.0]).unwrap().save(desk.path("model")).unwrap();
    desk.write("sixteen.csv", "16\n");
    assert_eq!(desk.last("predict --checkpoint model sixteen.csv --device cpu")["logits"][0], 3.0);
    desk.expect(0, "export --checkpoint model --onnx model.onnx");
    assert!(desk.read("model.onnx").windows(4).any(|bytes| bytes == 10f32.to_le_bytes()));
}

#[test]
fn resnet18_starts_from_torchvisions_distribution() {
    let model = Architecture::built_in("resnet18").unwrap().build().unwrap();
    for (layer, fan_out) in [("conv1", 64 * 7 * 7), ("layer2.0.conv1", 128 * 3 * 3), ("layer3.0.downsample.0", 256)] {
        let values = model.parameters_of(layer).unwrap()[0].to_vec().unwrap();
        let moment =
            |power| values.iter().map(|&value| f64::from(value).powi(power)).sum::<f64>() / values.len() as f64;
        let variance = 2.0 / f64::from(fan_out);
        assert!((moment(2) / variance - 1.0).abs() < 0.05, "{layer}: {}", moment(2));
        // A uniform distribution would give 1.8.
        assert!((moment(4) / moment(2).powi(2) - 3.0).abs() < 0.2, "{layer}: {}", moment(4));
    }
}

#[test]
fn a_mirror_beside_data_is_said_to_go_unused() {
    let desk = Desk::new();
    desk.write("a.csv", "a,label\n1.5,x\n2.5,y\n");
    let (_, notes) = desk.expect(0, "plan --data a.csv --mirror http://127.0.0.1:1");
    assert_mentions(&notes, &["--mirror applies only to --download"]);
}

#[test]
#[cfg(all(feature = "download", target_os = "linux"))]
fn a_download_goes_through_a_socks_proxy() {
    use std::io::{BufRead, BufReader, Read, Write};
    // No proxy is used for 127.0.0.1.
    let [proxy, mirror] = ["127.0.0.1:0", "127.0.0.2:0"].map(|address| std::net::TcpListener::bind(address).unwrap());
    let desk = Desk::new();
    let mut command = desk.command(&format!("plan --download --mirror http://{}", mirror.local_addr().unwrap()));
    command.env("ALL_PROXY", format!("socks5://{}", proxy.local_addr().unwrap()));
    std::thread::spawn(move || mirror.incoming().for_each(drop));
    // It answers for the mirror, with a status that tells who did.
    std::thread::spawn(move || {
        for mut stream in proxy.incoming().map(Result::unwrap) {
            let mut greeting = [0; 2];
            stream.read_exact(&mut greeting).unwrap();
            stream.read_exact(&mut vec![0; greeting[1].into()]).unwrap();
            stream.write_all(&[5, 0]).and_then(|()| stream.read_exact(&mut [0; 10])).unwrap();
            stream.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).unwrap();
            BufReader::new(&stream).lines().map(Result::unwrap).find(String::is_empty);
            stream.write_all(b"HTTP/1.1 418 X\r\nContent-Length: 0\r\n\r\n").unwrap();
        }
    });
    let output = command.env_remove("NO_PROXY").env_remove("no_proxy").output().unwrap();
    assert_mentions(&String::from_utf8_lossy(&output.stderr), &["status: 418"]);
}
